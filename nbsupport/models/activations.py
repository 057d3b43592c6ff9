"""Reading the inputs of a model's layers during a forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.ao.nn import quantized

from nbsupport.torch_state import use_torch_defaults

_LINEAR_TYPES = (nn.Linear, quantized.Linear)
_LAYER_TYPES = (nn.Conv2d, quantized.Conv2d, *_LINEAR_TYPES)


class _StopForward(BaseException):
    """Ends a forward pass early. A model's own `except Exception` does not catch it."""


def list_layer_names(module: nn.Module) -> list[str]:
    """Return the names of the 2-D convolutions and linear layers, including subclasses."""
    return [name for name, layer in module.named_modules() if isinstance(layer, _LAYER_TYPES)]


def _standardise_input(layer: nn.Module, values: Tensor) -> Tensor:
    """Convert `layer`'s input to float32 (N, C, H, W), (N, T, C) or (N, C)."""
    values = values.dequantize() if values.is_quantized else values.float()
    if values.ndim == (1 if isinstance(layer, _LINEAR_TYPES) else 3):
        return values[None]  # `squeeze` has removed the batch axis of a single image
    is_channels_last = isinstance(layer, _LINEAR_TYPES) and values.ndim > 3  # as in Swin
    return values.flatten(1, -2) if is_channels_last else values


@contextmanager
def capture_layer_inputs(
    module: nn.Module,
    layers: Sequence[str],
    summary: Callable[[Tensor], Tensor],
    stop_early: bool = False,
) -> Iterator[dict[str, Tensor]]:
    """Collect `summary` of the first input of each of `layers`, in execution order.

    With `stop_early`, the forward pass ends once all are collected. Not thread-safe.
    """
    summaries: dict[str, Tensor] = {}

    def capture_input(name: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        values = next(iter((*args, *kwargs.values())))
        if name in summaries or not isinstance(values, Tensor):
            return
        # The model may later overwrite its tensor in place, and may have enabled autocast.
        with use_torch_defaults():
            values = _standardise_input(layer, values)
            summaries[name] = (
                summary(values.clone()) if values.requires_grad else summary(values).clone()
            )
        if stop_early and len(summaries) == len(set(layers)):
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for name in layers:
            layer, hook = module.get_submodule(name), partial(capture_input, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield summaries
