"""Reading state dicts from checkpoint files without executing code, and loading them."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nbsupport.errors import InputError, get_choice, require

StateDict = Mapping[str, Tensor]

_SAVE_INSTRUCTION = "Save the weights alone: torch.save(model.state_dict(), path)."
# DataParallel and AveragedModel prefix every key; torch.compile does so at any depth.
_WRAPPER_PATTERN = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class _IgnoredValue:
    """Replaces a checkpoint's metadata object, whose own class is then never imported or run."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Replaces a dict subclass with a mapping that the restricted unpickler can fill."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


_METADATA_NAMES = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset int list range slice str",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
}
_DICT_NAMES = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_PLACEHOLDERS: list[Any] = [(_PlainDict, name) for name in _DICT_NAMES] + [
    (_IgnoredValue, f"{module}.{name}")
    for module, names in _METADATA_NAMES.items()
    for name in names.split()
]


def _describe_load_failure(header: bytes, error: Exception) -> str:
    """Return why a file that starts with `header` could not be read, and the remedy."""
    if header.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`."
    if "TorchScript" in str(error):
        return f"is a TorchScript archive, which contains code. {_SAVE_INSTRUCTION}"
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"contains a pickled {match[1]}, and unpickling it can run code. {_SAVE_INSTRUCTION}"
    if "Unsupported operand 149" in str(error):  # the FRAME opcode
        return "uses a pickle protocol above 3. Save it with torch.save's default pickle_protocol."
    detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return f"is corrupt, truncated, or not a checkpoint ({type(error).__name__}: {detail})."


def _read_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            header = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot open the weights file {path}: {error.strerror}.") from error
    try:
        if header[8:9] == b"{":  # safetensors: the length of a JSON header, then that header
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, torch.serialization.safe_globals(_PLACEHOLDERS):
            return torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many types on arbitrary bytes
        raise InputError(f"{path} {_describe_load_failure(header, error)}") from None


def _find_state_dicts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Yield each state dict nested in `value`, with its dot-separated path of keys."""
    if not isinstance(value, Mapping) or "param_groups" in value or len(keys) > 4:
        return  # "param_groups" marks an optimiser's state
    children = {key: child for key, child in value.items() if isinstance(key, str)}
    matrix_keys = [
        key for key, child in children.items() if isinstance(child, Tensor) and child.ndim > 1
    ]
    nested = [
        item for key, child in children.items() for item in _find_state_dicts(child, (*keys, key))
    ]
    if any("." in key for key in matrix_keys) or (matrix_keys and not nested):
        yield ".".join(keys), value
    else:
        yield from nested


def read_weights(path: Path, key: str | None = None) -> StateDict:
    """Read a state dict, bare or nested in a training checkpoint, without executing code.

    `key` selects one of several, such as "state_dict_ema"; dots separate nested keys.
    """
    state_dicts = dict(_find_state_dicts(_read_checkpoint(path)))
    require(state_dicts, f"{path} contains no state dict. {_SAVE_INSTRUCTION}")
    if key is not None:
        require("" not in state_dicts, f"{path} is a bare state dict. Remove model.weights_key.")
        return get_choice(state_dicts, key, f"state dict in {path} for model.weights_key =")
    require(
        len(state_dicts) == 1,
        f"{path} contains several state dicts. Set model.weights_key to the one that you serve: "
        f"{', '.join(state_dicts)}.",
    )
    return next(iter(state_dicts.values()))


def _match_keys(state_dict: StateDict, expected: StateDict) -> dict[str, Tensor]:
    """Rename the keys of `state_dict` to those of `expected`, ignoring the prefixes of wrappers."""
    expected_keys = {_WRAPPER_PATTERN.sub("", key): key for key in expected}
    values = {
        _WRAPPER_PATTERN.sub("", key): value
        for key, value in state_dict.items()
        if key != "n_averaged" or key in expected  # AveragedModel's counter
    }
    # A training wrapper, such as a LightningModule, adds the name of its attribute.
    unprefixed = {key.partition(".")[2]: value for key, value in values.items()}
    prefixes = {key.partition(".")[0] for key in values}
    if len(prefixes) == 1 and unprefixed.keys() <= expected_keys.keys():
        values = unprefixed
    return {expected_keys.get(key, key): value for key, value in values.items()}


def load_weights(model: nn.Module, state_dict: StateDict) -> nn.Module:
    """Load `state_dict` into `model` and return it. Tied weights need only one of their keys."""
    expected = model.state_dict(keep_vars=True)
    if state_dict.keys() != expected.keys():
        values = _match_keys(state_dict, expected)
        by_identity = {id(expected[key]): value for key, value in values.items() if key in expected}
        tied = {key: by_identity[id(x)] for key, x in expected.items() if id(x) in by_identity}
        state_dict = tied | values
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(f"The weights do not fit the model. {str(error)[:600]}") from error
    return model
