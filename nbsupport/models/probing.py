"""Checks, on a few probe images, that a model is a deterministic per-image classifier."""

import random
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbsupport.errors import InputError, require
from nbsupport.models.adapter import CallingConvention, LogitsAdapter
from nbsupport.seeding import use_seed

_REPEAT_COUNT = 32  # with 2 images, misses a 10% chance of a random change once in 800 times
_MAX_ROUNDING_ERROR = 0.05  # of the logits' range: what bfloat16 or a quantiser may cause
ImageRunner = Callable[[LogitsAdapter, Tensor], Tensor]  # returns the logits of one image


def draw_noise(*shape: int) -> Tensor:
    """Return fixed uniform noise in [0, 1) on the CPU, without using the global generator."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def build_probe(example: Tensor) -> Tensor:
    """Append noise to `example` (1, C, H, W), so that a blank image cannot hide a difference.

    The last image sets neither the minimum nor the maximum of the batch, so it reveals a model
    that depends on them.
    """
    full_contrast, noise = draw_noise(2, *example.shape).to(example.device)
    if example.min() > 0.25 or example.max() < 0.65:
        example = torch.cat([example, full_contrast])
    return torch.cat([example, 0.3 + 0.3 * noise])


def is_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Compare relative to the range of `expected`, which an added constant does not change."""
    if actual.shape != expected.shape:
        return False
    low, high = expected.aminmax()
    rounding_error = 4 * torch.finfo(torch.float32).eps * high.maximum(-low)
    return bool((actual - expected).abs().max() <= tolerance * (high - low) + rounding_error)


def is_dynamically_quantised(module: nn.Module) -> bool:
    """Return whether a layer of `module` takes its quantisation scale from the whole batch."""
    type_names = (
        str(layer._c._type()) if isinstance(layer, torch.jit.ScriptModule) else str(type(layer))
        for layer in module.modules()
    )
    return any(".quantized.dynamic." in name for name in type_names)


def _build_run_error(probe: Tensor, error: Exception) -> InputError:
    return InputError(
        f"The model does not run on images of shape {tuple(probe.shape[1:])}. It must take one "
        "float tensor (N, C, H, W) for any N (for torch.export, see dynamic_shapes). "
        f"{type(error).__name__}: {error}"
    )


def _find_calling_convention(adapter: LogitsAdapter, probe: Tensor) -> Tensor:
    """Set `adapter` to the first calling convention that works, and return `probe`'s logits."""
    weights = (weight for weight in adapter.parameters() if weight.is_floating_point())
    dtypes = dict.fromkeys([torch.float32, *(weight.dtype for weight in weights)])
    split_options = [True] if is_dynamically_quantised(adapter) else [False, True]
    device_options = [False] if probe.is_cpu else [False, True]
    errors = []
    for options in product(split_options, device_options, dtypes):
        adapter.convention = CallingConvention(*options)
        try:
            return adapter(probe)
        except Exception as exception:  # user code may raise anything
            errors.append(exception)
    for error in errors:
        if isinstance(error, InputError):  # the model ran, but its output is invalid
            raise error
    if len(dtypes) > 1:  # mixed dtypes, such as float32 normalisation before float16 weights
        logits = _find_calling_convention(adapter.float(), probe)
        adapter.update_convention(casts_weights=True)
        return logits
    raise _build_run_error(probe, errors[0]) from errors[0]


def _run_single_image(adapter: LogitsAdapter, probe: Tensor, run_image: ImageRunner) -> Tensor:
    """Return the logits of `probe`'s last image alone, which is padded if the model needs that."""
    with suppress(Exception):  # a `squeeze` may also remove the batch axis
        return run_image(adapter, probe[-1:])
    adapter.update_convention(pads_single_image=True)
    try:
        adapter(torch.cat([probe, probe[:1]]))  # an exported model may accept one batch size only
        return run_image(adapter, probe[-1:])
    except Exception as error:
        raise _build_run_error(probe, error) from error


def _get_mutable_state(module: nn.Module, device: torch.device) -> list[Any]:
    """Return a comparable snapshot of the random generators and of `module`'s buffers."""
    torch_states = [torch.get_rng_state()]
    if device.type == "cuda":
        torch_states.append(torch.cuda.get_rng_state(device))
    return [
        [state.numpy().tobytes() for state in torch_states],
        random.getstate(),
        np.random.get_state(legacy=True)[2],  # type: ignore[index]
        [(id(buffer), buffer.is_inference() or buffer._version) for buffer in module.buffers()],
    ]


def _check_determinism(
    adapter: LogitsAdapter, probe: Tensor, logits: Tensor, repeat_count: int
) -> None:
    require(
        all(is_close(adapter(probe), logits) for _ in range(repeat_count)),
        "The model is random or stateful: in eval mode, it returns different logits for the same "
        "images. Disable its dropout (F.dropout needs training=self.training), noise and running "
        "statistics or observers in eval mode, and trace or export it after calling .eval().",
    )


def _check_batch_independence(
    adapter: LogitsAdapter, probe: Tensor, logits: Tensor, single_logits: Tensor
) -> None:
    """Distinguish dependence on the batch from rounding errors that vary with the batch size."""
    # A batch of the same size runs the same kernels, so only the other images can matter.
    repeated_logits = adapter(probe[-1:].expand_as(probe))[-1:]
    require(
        _is_last_row_close(repeated_logits, logits)
        and _is_last_row_close(single_logits, logits, _MAX_ROUNDING_ERROR),
        "The model's output for an image depends on the other images in its batch. Give batch "
        "norms running statistics (track_running_stats=True), and compute any mean, minimum, "
        "maximum or softmax per image.",
    )


def _is_last_row_close(row: Tensor, logits: Tensor, tolerance: float = 1e-4) -> bool:
    is_same_width = row.shape[1] == logits.shape[1]
    return is_same_width and is_close(torch.cat([logits[:-1], row]), logits, tolerance)


def _has_output_activation(node: Any) -> bool:
    """Return whether the autograd graph at `node` has a sigmoid or softmax after its last layer."""
    name = "" if node is None else node.name()
    if not name or name.startswith(("Addmm", "Mm", "Convolution", "Linear")):
        return False
    return name.startswith(("Sigmoid", "Softmax", "Hardsigmoid", "Reciprocal")) or any(
        _has_output_activation(parent) for parent, _ in node.next_functions
    )


def _returns_probabilities(adapter: LogitsAdapter, probe: Tensor, logits: Tensor) -> bool:
    def is_in_unit_interval(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if not is_in_unit_interval(logits):
        return False
    if ((logits.sum(1) - 1).abs() < 1e-4).all():
        return True
    # A few logits may lie in [0, 1] by chance, so a sigmoid needs more evidence.
    with suppress(RuntimeError), torch.enable_grad():
        if node := adapter(probe.clone().requires_grad_()).grad_fn:
            return _has_output_activation(node)
    return is_in_unit_interval(adapter(torch.cat([100 * probe, -100 * probe])))


def build_adapter(
    module: nn.Module, probe: Tensor, run_image: ImageRunner
) -> tuple[LogitsAdapter, Tensor]:
    """Validate `module` on `probe`, and return its adapter and `probe`'s logits.

    An ordinary model takes two forward passes: `probe`, then its last image through `run_image`.
    More follow only to diagnose an anomaly.
    """
    adapter = LogitsAdapter(module, CallingConvention())
    cuda_devices = [probe.device] if probe.is_cuda else []
    with use_seed(0), torch.random.fork_rng(cuda_devices), torch.no_grad():
        initial_state = _get_mutable_state(module, probe.device)
        logits = _find_calling_convention(adapter, probe)
        require(logits.isfinite().all(), "The model returned NaN or infinite logits.")
        single_logits = _run_single_image(adapter, probe, run_image)
        if _get_mutable_state(module, probe.device) != initial_state:
            _check_determinism(adapter, probe, logits, _REPEAT_COUNT)
        if not _is_last_row_close(single_logits, logits):
            _check_determinism(adapter, probe, logits, 2)
            _check_batch_independence(adapter, probe, logits, single_logits)
        require(
            not _returns_probabilities(adapter, probe, logits),
            "The model returns probabilities. Remove its final softmax or sigmoid, so that it "
            "returns logits.",
        )
    return adapter, logits


@torch.enable_grad()
def compute_probe_gradient(adapter: LogitsAdapter, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the input gradient of a fixed mixture of them (0 if detached).

    Unlike a loss, the mixture does not saturate on confident predictions.
    """
    images = images.clone().requires_grad_()
    logits = adapter(images)
    if not logits.requires_grad:
        return logits, torch.zeros_like(images)
    weights = draw_noise(*logits.shape).to(logits.device) - 0.5
    (gradient,) = torch.autograd.grad((weights * logits).sum(), images, materialize_grads=True)
    return logits.detach(), gradient


def find_gradient_failure(adapter: LogitsAdapter, probe: Tensor) -> str | None:
    """Return why `adapter` has no input gradient, or None if it has one at any test image."""
    if is_dynamically_quantised(adapter):  # a path around the int8 layers gives a wrong gradient
        return "its gradient is zero through its quantised layers"
    # A saturated network has a zero gradient at some images, so brightness and contrast vary.
    noise = draw_noise(*probe.shape).to(probe.device)
    blends = (probe.lerp(noise, weight) for weight in (0.0, 0.1, 1.0))
    try:
        for images, scale in product(blends, (1.0, 0.5, 0.1)):
            if compute_probe_gradient(adapter, scale * images)[1].any():
                return None
    except RuntimeError as error:
        return f"computing its gradient fails ({error})"
    return (
        "its gradient is zero at every image tried, as after rounding, quantisation, detach() or "
        "torch.no_grad() in forward"
    )
