"""What identifies a model in a saved file: a hash of its weights, and its logits on one image."""

from collections.abc import Sequence

from torch import Tensor, nn

from nbsupport.errors import require
from nbsupport.models.copying import check_module
from nbsupport.models.probing import draw_noise
from nbsupport.storage import compute_hash


def hash_weights(model: nn.Module) -> str:
    """Return a hash of the names, shapes and float32 values of the tensors in the state dict."""
    state = model.state_dict().items()
    # `dequantize` converts any dtype to float32, whereas `float` rejects quantised tensors.
    return compute_hash(
        {key: value.detach().dequantize() for key, value in state if isinstance(value, Tensor)}
    )


def build_probe_image(shape: Sequence[int]) -> Tensor:
    """Return a batch of one noise image, whose logits tell apart models that differ in code."""
    return draw_noise(1, *shape)


def check_weights(model: nn.Module, expected_hash: str, mismatch: str) -> None:
    """Raise an `InputError` that starts with `mismatch`, unless `model` has `expected_hash`."""
    check_module(model)
    require(
        hash_weights(model) == expected_hash,
        f"{mismatch}: the weights or their names differ. Load those weights, or refit it.",
    )


def check_probe_logits(
    logits: Tensor, expected: Tensor, mismatch: str, is_shift_invariant: bool = True
) -> None:
    """Raise an `InputError` that starts with `mismatch`, unless `logits` are near `expected`."""
    logits, expected = logits.double(), expected.double()
    require(
        logits.shape == expected.shape,
        f"{mismatch}: it expects {expected.shape[1]} logits, not {logits.shape[1]}.",
    )
    errors = logits - expected
    if is_shift_invariant:
        errors -= errors.mean()
    # 1% of the range covers another device's arithmetic; the rest is rounding of a constant.
    magnitude = logits.abs().max() + expected.abs().max()
    tolerance = 1e-2 * (expected.max() - expected.min()) + 1e-6 * magnitude
    require(
        errors.abs().max() <= tolerance,
        f"{mismatch}: the same weights give logits that differ by {errors.abs().max():.3g}, "
        f"over the tolerance of {tolerance:.3g}. Check the normalisation.",
    )
