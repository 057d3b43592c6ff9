"""The number of images whose forward and backward pass fits in a GPU's free memory."""

from contextlib import suppress

import torch
from torch import Tensor, nn

# The backward pass, cuDNN's workspace and an attack's own tensors need the rest.
_ACTIVATION_FRACTION = 1 / 3


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory of the CUDA `device`, including what torch has cached."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def measure_bytes_per_image(module: nn.Module, images: Tensor) -> int:
    """Return the size of the activations that the frozen `module` saves for its backward pass.

    It is at least the size of the image, as for a model without a gradient.
    """
    activations = {id(images): images}

    def record_tensor(tensor: Tensor) -> None:
        if tensor.requires_grad:  # unlike the weights
            activations[id(tensor)] = tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda packed: packed)
    with suppress(RuntimeError), torch.enable_grad(), hooks:
        module(images.clone().requires_grad_())
    byte_count = sum(tensor.nbytes for tensor in activations.values())
    activations.clear()  # the graph refers to `record_tensor`, a cycle that Python cannot collect
    return byte_count // len(images)


def fit_batch_size(module: nn.Module, images: Tensor, max_batch_size: int) -> int:
    """Return the batch size for `module` on the CUDA device of `images`, a few examples.

    Below `max_batch_size` it is a power of 2, so that it seldom varies with the free memory.
    """
    budget = _ACTIVATION_FRACTION * get_free_bytes(images.device)
    image_count = max(1, int(budget / measure_bytes_per_image(module, images)))
    return max_batch_size if image_count >= max_batch_size else 1 << image_count.bit_length() - 1
