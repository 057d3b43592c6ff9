"""Batch-by-batch evaluation, whose memory does not grow with the number of images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass
class Batcher:
    """Splits work into batches of `batch_size`, which it halves when a device is out of memory."""

    batch_size: int

    def run_batches(self, function: Callable[[slice], T], count: int) -> Iterator[tuple[slice, T]]:
        """Yield consecutive slices of `range(count)`, at least one, each with `function(slice)`."""
        start, batch_size = 0, self.batch_size
        while True:
            indices = slice(start, min(start + batch_size, count))
            try:
                output = function(indices)
            except torch.OutOfMemoryError:
                if not (batch_size := (indices.stop - start) // 2):
                    raise
                continue  # leaving the handler frees the failed attempt's tensors
            self.batch_size, start = batch_size, indices.stop
            yield indices, output
            if start == count:
                return


def map_batches(
    function: Callable[[Tensor], Sequence[Tensor]], images: Tensor, batch_size: int
) -> list[Tensor]:
    """Apply `function` to each batch of `images`, and concatenate each of its (n, ...) outputs.

    The results are preallocated. Small tensors kept between the large temporaries of successive
    batches would fragment the heap, until it is as large as all images in float32.
    """
    results: list[Tensor] = []
    batches = Batcher(batch_size).run_batches(lambda batch: function(images[batch]), len(images))
    for indices, outputs in batches:
        results = results or [item.new_empty(len(images), *item.shape[1:]) for item in outputs]
        for result, output in zip(results, outputs, strict=True):
            result[indices] = output
    return results
