"""An oracle for the bounds: textbook IBP and CROWN on explicit float64 matrices, for one image."""

from itertools import product

import numpy as np


def build_matrices(layers, shape):
    """Return each layer as (matrix, bias), acting on inputs flattened in (C, H, W) order."""
    matrices = []
    for layer in layers:
        kernel, stride, padding = layer.weight.double().numpy(), layer.stride, layer.padding
        sizes = [
            (size + 2 * padding - kernel_size) // stride + 1
            for size, kernel_size in zip(shape[1:], kernel.shape[2:], strict=True)
        ]
        matrix = np.zeros((len(kernel), *sizes, *shape))
        for row, column, i, j in product(*map(range, (*sizes, *kernel.shape[2:]))):
            y, x = row * stride - padding + i, column * stride - padding + j
            if 0 <= y < shape[1] and 0 <= x < shape[2]:
                matrix[:, row, column, :, y, x] = kernel[:, :, i, j]
        shape = matrix.shape[:3]
        bias = layer.bias.double().numpy().repeat(np.prod(sizes))
        matrices.append((matrix.reshape(len(bias), -1), bias))
    return matrices


def _minimise_over_box(matrix, bias, lower, upper):
    return np.minimum(matrix * lower, matrix * upper).sum(1) + bias


def _minimise_by_crown(matrix, bias, earlier_layers, lower, upper):
    for layer_matrix, layer_bias, layer_lower, layer_upper in reversed(earlier_layers):
        matrix = matrix.copy()
        for unit, (low, high) in enumerate(zip(layer_lower, layer_upper, strict=True)):
            column = matrix[:, unit]
            if high <= 0:
                column[:] = 0
            elif low < 0:
                chord_slope = high / (high - low)
                bias = bias - np.minimum(column, 0) * chord_slope * low
                column *= np.where(column < 0, chord_slope, float(high > -low))
        matrix, bias = matrix @ layer_matrix, bias + matrix @ layer_bias
    return _minimise_over_box(matrix, bias, lower, upper)


def bound_margins(matrices, image, eps, label, use_crown):
    """Return lower bounds on logit `label` minus each logit, over the clipped ε-ball."""
    pixels = image.double().numpy().ravel()
    inputs = box = (pixels - eps).clip(0, 1), (pixels + eps).clip(0, 1)
    earlier_layers = []
    for matrix, bias in matrices[:-1]:
        lower = _minimise_over_box(matrix, bias, *box)
        upper = -_minimise_over_box(-matrix, -bias, *box)
        if use_crown:
            is_unstable = (lower < 0) & (upper > 0)
            crown_lower = _minimise_by_crown(matrix, bias, earlier_layers, *inputs)
            crown_upper = -_minimise_by_crown(-matrix, -bias, earlier_layers, *inputs)
            lower = np.where(is_unstable, np.maximum(lower, crown_lower), lower)
            upper = np.where(is_unstable, np.minimum(upper, crown_upper), upper)
        earlier_layers.append((matrix, bias, lower, upper))
        box = lower.clip(0), upper.clip(0)
    matrix, bias = (values[label] - values for values in matrices[-1])
    bounds = _minimise_over_box(matrix, bias, *box)
    if use_crown:
        bounds = np.maximum(bounds, _minimise_by_crown(matrix, bias, earlier_layers, *inputs))
    return bounds
