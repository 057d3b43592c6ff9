"""The check that adversarial examples belong to the source images that they are paired with."""

import math

import torch
from torch import Tensor

from nbsupport.batching import map_batches
from nbsupport.errors import require
from nbsupport.inputs import dequantise_images

_SUSPECT_COUNT, _VALUE_COUNT = 16, 512
# Upper bounds on the distance to the nearest candidate, over that to the second nearest.
_CERTAIN_RATIO, _LIKELY_RATIO = 0.25, 0.8


def check_source_order(
    description: str, examples: Tensor, candidates: Tensor, source_indices: Tensor
) -> None:
    """Raise `InputError` if `examples` are perturbations of other `candidates` than their sources.

    `examples` are floats, and `candidates[source_indices]` their uint8 sources. A large distance
    from the source proves nothing, since an attack may invert or rotate an image. The evidence is
    that an example is much nearer to one other candidate than to all the rest, in L2 or in L∞.
    """
    if len(candidates) < 2:
        return
    generator = torch.Generator().manual_seed(0)
    columns = torch.randperm(examples[0].numel(), generator=generator)[:_VALUE_COUNT]
    values = examples.flatten(1)[:, columns]

    def select_values(pixels: Tensor) -> Tensor:
        return dequantise_images(pixels.flatten(1)[:, columns])

    # An example with a wrong source is among the farthest from it.
    source_values = torch.cat(
        [select_values(candidates[part]) for part in source_indices.split(64)]
    )
    suspects = (values - source_values).norm(dim=1).argsort(descending=True)[:_SUSPECT_COUNT]

    def compute_distances(pixels: Tensor) -> list[Tensor]:
        return [torch.cdist(select_values(pixels), values[suspects], p) for p in (2, math.inf)]

    for distances in map_batches(compute_distances, candidates, 1024):
        (nearest, second), (matches, _) = distances.topk(2, dim=0, largest=False)
        is_other = matches != source_indices[suspects]
        ratios = torch.where(is_other & (second > 0.01), nearest / second, 1)
        for max_ratio, min_count in ((_CERTAIN_RATIO, 2), (_LIKELY_RATIO, _SUSPECT_COUNT // 2)):
            # Distinct matches, since unrelated images are often all nearest to the same one.
            require(
                len(matches[ratios < max_ratio].unique()) < min_count,
                f"{description} does not keep the order of its source images: the image at index "
                f"{int(suspects[ratios.argmin()])}, among others, is a perturbation of another "
                "image than its source.",
            )
