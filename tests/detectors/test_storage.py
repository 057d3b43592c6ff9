import os

import pytest
import safetensors.torch
import torch

from nbsupport import InputError, storage
from nbsupport.detectors.calibration import Rule


@pytest.mark.parametrize("tag", [None, "Rule", "tensor"])
def test_duplicate_tag_is_rejected(tag):
    with pytest.raises(TypeError, match=f"tag '{tag or 'Rule'}' .* already registered"):
        type("Rule", (storage.Stored,), {}, tag=tag)
    assert storage.Stored.registry["Rule"] is Rule


def test_any_changed_byte_is_rejected(tmp_path):
    value = {"rule": Rule(("a", "b"), 2), "x": torch.arange(4.0), "fp": 0.05}
    storage.save_file(value, path := tmp_path / "file")
    contents = path.read_bytes()
    for index, byte in enumerate(contents):
        for bit_mask in (1, 3):  # 3 turns the format "2" into "1"
            path.write_bytes(contents[:index] + bytes([byte ^ bit_mask]) + contents[index + 1 :])
            with pytest.raises(InputError):
                storage.load_file(path)


@pytest.mark.parametrize(
    "tree", ['{"Unknown": {}}', '{"Rule": {"size": 1}}', '{"Rule": 1}', '{"tensor": "x"}', "{}", ""]
)
def test_unknown_record_raises_input_error(tree, tmp_path):
    safetensors.torch.save_file({}, tmp_path / "file", {"format": "1", "tree": tree})
    with pytest.raises(InputError, match="holds no nbsupport file"):
        storage.load_file(tmp_path / "file")


def test_scalar_empty_and_strided_tensors_round_trip(tmp_path):
    tensors = [torch.tensor(True), torch.ones(0, 3), torch.ones(1, 5)[:, 2], torch.eye(3)[1:].T]
    storage.save_file(tensors, tmp_path / "file")
    assert all(map(torch.equal, storage.load_file(tmp_path / "file"), tensors))


def test_loaded_arrays_are_independent_of_file(tmp_path):
    storage.save_file(torch.ones(10_000), path := tmp_path / "file")
    loaded = storage.load_file(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert loaded.sum() == 10_000


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_written_file_follows_umask(umask, mode, tmp_path):
    previous_umask = os.umask(umask)
    try:
        storage.write_atomically(tmp_path / "file", "text")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "file").stat().st_mode & 0o777 == mode
