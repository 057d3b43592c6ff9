import argparse
import collections
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from nbsupport import InputError
from nbsupport.models.checkpoints import load_weights, read_weights
from nbsupport.models.external import create_timm_model

pytestmark = pytest.mark.filterwarnings("ignore")


def build_tied_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def add_prefix(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def save_training_checkpoint(model, path, **options):
    optimiser = torch.optim.Adam(model.parameters())
    optimiser.state[model[0].weight]["exp_avg"] = torch.ones(3, 3)
    checkpoint = {
        "args": argparse.Namespace(output=pathlib.Path("runs"), mean=np.ones(3)),
        "metric": np.float64(0.9),
        "best": {"loss": torch.tensor(0.1)},
        "history": collections.defaultdict(list, loss=[0.2, 0.1]),
        "version": torch.__version__,
        "optimizer": optimiser.state_dict(),
        "state_dict_ema": None,
        "net": model.state_dict(),
    }
    torch.save(checkpoint, path, **options)


SAVE_FUNCTIONS = {
    "state_dict": lambda model, path: torch.save(model.state_dict(), path),
    "training_checkpoint": save_training_checkpoint,
    "legacy_format": lambda model, path: save_training_checkpoint(
        model, path, _use_new_zipfile_serialization=False
    ),
    "safetensors_with_tied_weights": safetensors.torch.save_model,
    "compiled_data_parallel": lambda m, path: torch.save(add_prefix("_orig_mod.module.", m), path),
    "lightning": lambda model, path: torch.save({"state_dict": add_prefix("net.", model)}, path),
    "averaged": lambda m, path: torch.save(
        torch.optim.swa_utils.AveragedModel(m).state_dict(), path
    ),
}


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_saved_weights_are_restored(name, is_wrapped, tmp_path):
    saved, model = build_tied_model(), build_tied_model()
    SAVE_FUNCTIONS[name](saved, str(tmp_path / "weights.bin"))
    target = nn.ModuleDict({"module": model}) if is_wrapped else model
    load_weights(target, read_weights(tmp_path / "weights.bin"))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_checkpoint_with_several_state_dicts_requires_key(tmp_path):
    model, average, path = build_tied_model(), build_tied_model(), tmp_path / "last.pth.tar"
    torch.save({"state_dict": model.state_dict(), "ema": {"module": average.state_dict()}}, path)
    with pytest.raises(InputError, match=r"model\.weights_key.*state_dict, ema\.module"):
        read_weights(path)
    with pytest.raises(InputError, match=r"'model'\. Choose from: state_dict, ema\.module"):
        read_weights(path, "model")
    assert torch.equal(read_weights(path, "ema.module")["0.weight"], average[0].weight)


def save_truncated(path):
    torch.save(build_tied_model().state_dict(), path)
    os.truncate(path, 500)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: None, "No such file"),
        (save_truncated, "corrupt, truncated"),
        (lambda path: path.write_bytes(b""), "corrupt, truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a checkpoint"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: torch.save(nn.Linear(1, 1), path), r"pickled torch\.nn\..*Linear"),
        (lambda path: torch.jit.script(nn.Linear(1, 1)).save(path), "TorchScript"),
        (lambda path: torch.save({"w": torch.eye(2)}, path, pickle_protocol=4), "protocol"),
        (lambda path: torch.save({"epoch": 3}, path), "no state dict"),
    ],
)
def test_unreadable_file_is_rejected_with_its_cause(save, message, tmp_path):
    save(tmp_path / "weights.pt")
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "weights.pt")


def test_reading_a_checkpoint_executes_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "created"),)

    checkpoint = {"args": argparse.Namespace(value=CreatesDirectory()), "w": torch.eye(2)}
    torch.save(checkpoint, tmp_path / "weights.pt")
    with pytest.raises(InputError, match=r"pickled os\.makedirs"):
        read_weights(tmp_path / "weights.pt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(("name", "channels"), [("tresnet_m", 3), ("test_resnet", 1)])
def test_timm_sizes_are_inferred_from_state_dict(name, channels):
    saved = timm.create_model(name, num_classes=7, in_chans=channels)
    model = create_timm_model(name, {}, add_prefix("module.", saved))
    assert [x.shape for x in model.parameters()] == [x.shape for x in saved.parameters()]
