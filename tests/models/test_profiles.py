"""The networks that the profiles name: the shipped ones, and the paper's."""

import pytest
import torch

from nbsupport import InputError, Study, data, storage
from nbsupport.models.architectures import build_model
from nbsupport.models.shipped import SHIPPED_WEIGHTS
from nbsupport.models.training import train_classifier
from nbsupport.study.config.profiles import load_settings


def build_profile_model(settings):
    model = settings.model
    channels = 3 if settings.data == "cifar10" else 1
    return build_model(
        model.architecture, channels, 10, depth=model.depth, width=model.width
    ), channels


@pytest.mark.parametrize(
    ("profile", "million_parameters"),
    [
        ("paper_mnist", 5.50),
        ("paper_mnist_dualpath", 47.75),
        ("paper_fashion_mnist", 47.75),
        ("paper_cifar10", 1.02),
    ],
)
def test_paper_models_have_published_size_and_are_trainable(profile, million_parameters):
    settings = load_settings(profile)
    model, channels = build_profile_model(settings)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(
        million_parameters, rel=0.002
    )
    initial_weight, batch = (
        model[0].weight.clone(),
        (torch.rand(4, channels, 28, 28), torch.arange(4)),
    )
    recipe = settings.training.model_dump() | {"epochs": 1}
    train_classifier(model, batch, batch, **recipe, seed=0, device=torch.device("cpu"))
    assert not torch.equal(initial_weight, model[0].weight)


@pytest.mark.parametrize("profile", ["mnist", "fashion_mnist", "cifar10", "sieve_mnist"])
def test_shipped_weights_match_their_profile(profile):
    settings = load_settings(profile)
    path = SHIPPED_WEIGHTS / f"{settings.data}.safetensors"
    checkpoint = storage.load_file(path)
    assert path.stat().st_size <= 3e6
    architecture = settings.model.model_dump(include={"architecture", "depth", "width"})
    assert checkpoint.recipe == architecture | settings.training.model_dump()
    build_profile_model(settings)[0].load_state_dict(checkpoint.weights)


def test_shipped_fashion_model_classifies_sample_test_images():
    model, sample = (
        build_profile_model(load_settings("fashion_mnist"))[0].eval(),
        data.load_dataset("fashion_sample"),
    )
    model.load_state_dict(storage.load_file(SHIPPED_WEIGHTS / "fashion_mnist.safetensors").weights)
    with torch.no_grad():
        predictions = model(sample.images[-500:] / 255).argmax(1)
    assert (predictions == sample.labels[-500:]).float().mean() > 0.91


def test_shipped_weights_are_rejected_for_different_recipe():
    with pytest.raises(InputError, match=r"epochs = 3.*model\.shipped=false"):
        _ = Study("mnist", {"training.epochs": 3}).cnn.checkpoint


def test_shipped_weights_are_rejected_for_different_data(tmp_path, monkeypatch):
    (tmp_path / "mnist.npz").symlink_to(SHIPPED_WEIGHTS.parents[1] / "data" / "fashion_sample.npz")
    monkeypatch.setenv("NBSUPPORT_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"differs from the official.*model\.shipped=false"):
        Study("mnist").validate_inputs(["01"])
