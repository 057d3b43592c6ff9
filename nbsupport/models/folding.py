"""Batch-norm folding that edits layers in place, so that `forward`, hooks and names survive.

`torch.fx` would replace `forward` by a trace, which drops custom backward passes and layer
subclasses, and it patches `nn.Module` for all threads while it traces.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

_LAYER_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# The functions through which a tensor's values reach Python, where they can select a branch.
_VALUE_READERS = {
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("allclose", "equal", "is_nonzero", "item", "numpy", "tolist"),
    *("argwhere", "nonzero", "unique"),  # through the shape of the result
}


def _iterate_tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list):
        for value in values:
            yield from _iterate_tensors(value)


class DataFlowRecorder(TorchFunctionMode):
    """Records, for each tensor, the results of the torch functions that consume it."""

    def __init__(self) -> None:
        super().__init__()
        self.has_dynamic_control_flow = False
        self._results: dict[int, list[Any]] = defaultdict(list)
        self._inputs: list[Tensor] = []  # keeps their ids unique

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        self.has_dynamic_control_flow |= name in _VALUE_READERS
        is_metadata_query = name != "__setitem__" and next(_iterate_tensors(result), None) is None
        if not is_metadata_query:
            for tensor in _iterate_tensors([args, *kwargs.values()]):
                self._results[id(tensor)].append(result)
                self._inputs.append(tensor)
        return result

    def get_only_result(self, tensor: Any) -> Any:
        """Return the result of the only call that consumed `tensor`; None for 0 or several."""
        results = self._results.get(id(tensor), [])
        return results[0] if len(results) == 1 else None


def is_unmodified(layer: nn.Module, *types: type) -> bool:
    """Return whether `layer` has exactly one of `types`, with no hook or patched `forward`."""
    return type(layer) in types and not (
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
        or "forward" in vars(layer)
    )


def find_foldable_pairs(module: nn.Module, recorder: DataFlowRecorder) -> list[tuple[str, str]]:
    """Return the names of each layer and the batch norm that alone consumes its output.

    Both must have run exactly once in the forward pass that `recorder` has seen.
    """
    if recorder.has_dynamic_control_flow:  # another input may use the layers differently
        return []
    norm_names = {
        id(result): name
        for name, norm in module.named_modules()
        if is_unmodified(norm, *NORM_TYPES)
        and (result := recorder.get_only_result(norm.running_mean)) is not None
    }
    pairs = []
    for name, layer in module.named_modules():
        if is_unmodified(layer, *_LAYER_TYPES):
            output = recorder.get_only_result(layer.weight)
            norm_name = norm_names.get(id(recorder.get_only_result(output)))
            # On tokens, a linear layer and a batch norm act on different axes.
            if norm_name is not None and output.ndim == layer.weight.ndim:
                pairs.append((name, norm_name))
    return pairs


def fold_batch_norms(module: nn.Module, pairs: list[tuple[str, str]]) -> None:
    """Merge each batch norm of `pairs` into its layer's weights, and make it an identity."""
    for names in pairs:
        layer: Any = module.get_submodule(names[0])
        norm: Any = module.get_submodule(names[1])
        statistics = norm.running_mean, norm.running_var, norm.eps
        layer.weight, layer.bias = fuse_conv_bn_weights(
            layer.weight, layer.bias, *statistics, norm.weight, norm.bias
        )
        norm.__class__ = nn.Identity
