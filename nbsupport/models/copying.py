"""Independent copies of users' modules, including those that `copy.deepcopy` gets wrong."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbsupport.errors import InputError, require

Memo = dict[int, Any]  # `copy.deepcopy`'s table from the id of an object to its copy
_IMMUTABLE_TYPES = {bool, int, float, str, type(None)}


class _DetachedCopyMode(TorchFunctionMode):
    """Deep-copies tensors without their autograd history, which `copy.deepcopy` rejects.

    Pruning, `weight_norm` and stored activations leave such tensors on a module.
    """

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and type(args[0]) is Tensor:
            return args[0].detach().to(self.device, copy=True)
        return function(*args, **kwargs or {})


def _find_uncopyable_attributes(model: nn.Module) -> Memo:
    """Return a memo that shares each attribute that cannot be copied, such as a lock or a file."""
    layers = {id(layer): layer for layer in model.modules()}
    shared = {}
    for layer in layers.values():
        for value in vars(layer).values():
            try:
                copy.deepcopy(value, dict(layers))
            except Exception:  # `__deepcopy__` and `__reduce__` are user code
                shared[id(value)] = value
    return shared


def _rebind_closure(value: Any, memo: Memo) -> Any:
    """Return `value` with the objects that it captures replaced by their copies in `memo`.

    `copy.deepcopy` shares functions, so a hook or a patched `forward` that captures a layer
    would keep running the original.
    """
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(*(_rebind_closure(x, memo) for x in (value.__func__, value.__self__)))
    if not isinstance(value, FunctionType):
        return value
    cells = tuple(CellType() for _ in value.__closure__ or ())
    function = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
    memo[id(value)] = function  # before the recursion, since a function may capture itself
    vars(function).update(vars(value))
    function.__kwdefaults__ = value.__kwdefaults__
    function.__defaults__ = tuple(_rebind_closure(x, memo) for x in value.__defaults__ or ())
    references = list(zip(function.__defaults__, value.__defaults__ or (), strict=True))
    for cell, original_cell in zip(cells, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            cell.cell_contents = _rebind_closure(original_cell.cell_contents, memo)
            references.append((cell.cell_contents, original_cell.cell_contents))
    if all(new is old for new, old in references):
        memo[id(value)] = value  # which remains picklable
    return memo[id(value)]


def _copy_state(value: Any, memo: Memo) -> Any:
    """Deep-copy a layer's attribute, with shortcuts for its constants and its empty hook tables."""
    if type(value) in _IMMUTABLE_TYPES:
        return value
    if type(value) in (OrderedDict, dict, set) and not value:
        return memo.setdefault(id(value), type(value)())
    return copy.deepcopy(value, memo)


def _copy_builtin_layers(model: nn.Module) -> Memo:
    """Return a memo with copies of torch's own leaf layers, made in half of `deepcopy`'s time."""
    memo: Memo = {}
    for layer in model.modules():
        is_builtin = type(layer).__module__.startswith("torch.nn.modules.")
        if is_builtin and not layer._modules and id(layer) not in memo:
            memo[id(layer)] = clone = object.__new__(type(layer))
            state = layer.__getstate__()
            clone.__setstate__({key: _copy_state(value, memo) for key, value in state.items()})
    return memo


def _copy_with_closures(model: nn.Module, device: torch.device | None) -> nn.Module:
    with torch.no_grad(), _DetachedCopyMode(device):  # TorchScript's copy records a graph
        try:
            memo = _copy_builtin_layers(model)
            module = copy.deepcopy(model, memo)
        except Exception:
            memo = _find_uncopyable_attributes(model)
            module = copy.deepcopy(model, memo)
    for layer in module.modules():
        namespaces: list[Any] = [vars(layer), layer._forward_pre_hooks, layer._forward_hooks]
        for namespace in namespaces:
            for key, value in namespace.items():
                if isinstance(value, FunctionType | MethodType):
                    namespace[key] = _rebind_closure(value, memo)
    return module


def check_module(model: object) -> None:
    """Raise `InputError` unless `model` is a `torch.nn.Module` whose weights have values."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. Load a state dict into "
            "its module, wrap a function in a module, or call .module() on an ExportedProgram."
        )
    tensors = chain(model.parameters(), model.buffers())
    require(
        not any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors),
        "The model has uninitialised weights (a lazy module, or the meta device). Load its "
        "trained weights first.",
    )


def copy_module(model: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return a copy of `model` in eval mode with the same layer names, on `device` if given."""
    if isinstance(model, nn.parallel.DistributedDataParallel):  # a copy would join its processes
        return nn.Sequential(OrderedDict(module=copy_module(model.module, device))).eval()
    try:
        module = _copy_with_closures(model, device)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied: {error}. Make copy.deepcopy(model) succeed."
        ) from error
    with suppress(NotImplementedError):  # an exported module has its mode compiled in
        module.eval()
    for layer in module.modules():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []  # replicas would each show a hook only part of the batch
    return module if device is None else module.to(device)


def copy_and_freeze(model: nn.Module) -> nn.Module:
    """Return a copy of `model` in eval mode that is differentiable only in its input."""
    module = copy_module(model)
    for parameter in module.parameters():  # TorchScript has no requires_grad_
        parameter.requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for them in eval mode
            layer.training, layer.dropout = True, 0.0
    return module
