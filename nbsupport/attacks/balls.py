"""The ε-balls of 8-bit images that bound a perturbation, in L∞ and in L2."""

import math
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from nbsupport.attacks.pixels import (
    broadcast_per_image,
    compute_l2_norm,
    mask_saturated_pixels,
    normalise_l2,
    quantise_images,
    sample_noise,
)
from nbsupport.errors import InputError, require
from nbsupport.inputs import dequantise_images


class LinfBall:
    """The 8-bit images within L∞ distance `eps` of `images`, with the bounds `low` and `high`.

    `eps` is one radius, or a tensor (N, 1, 1, 1) with a radius of at least 1/255 for each image.
    """

    def __init__(self, images: Tensor, eps: float | Tensor) -> None:
        is_uniform = not isinstance(eps, Tensor)
        if is_uniform and not 0 <= eps <= 1:
            raise InputError(f"eps must be from 0 to 1, not {eps}. For 8 levels, pass 8 / 255.")
        self.centre, self.eps = images, eps
        tolerance = 1e-4  # 255 * (8 / 255) may round to slightly less than 8
        radius_levels, levels = 255 * eps + tolerance, 255 * images
        self.low = dequantise_images((levels - radius_levels).ceil_().clamp_(min=0))
        self.high = dequantise_images(levels.add_(radius_levels).floor_().clamp_(max=255))
        if is_uniform and radius_levels < 1:  # an off-grid value with no level in reach stays
            is_empty = self.low > self.high
            self.low[is_empty] = self.high[is_empty] = images[is_empty]

    def sample_points(self) -> Tensor:
        """Sample one point per image uniformly, before clipping and quantisation."""
        return self.centre + sample_noise(self.centre) * self.eps

    def compute_direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Compute the steepest-ascent direction of L∞ norm 1 at `points`."""
        return gradient.sign()

    def clip_points(self, points: Tensor) -> Tensor:
        """Return the points in the ball that are nearest to `points`, without quantisation."""
        return points.clamp(self.low, self.high)

    def project(self, images: Tensor) -> Tensor:
        """Return the 8-bit images in the ball that are nearest to `images`."""
        return quantise_images(images).clamp_(self.low, self.high)


def quantise_within_radius(centre: Tensor, images: Tensor, eps: float, norm: float) -> Tensor:
    """Round `images` to 8 bits within the Lp distance `eps` of `centre`, for a finite p = `norm`.

    Rounding changes the norm, so a perturbation δ on the sphere becomes round(s · δ) with the
    largest scale s that fits. For a linear objective, that is the best use of an L2 budget.
    """
    centre_levels = 255 * centre
    perturbations = 255 * images - centre_levels
    radius = 255 * eps * (1 - 1e-5)  # so that a float32 norm cannot exceed eps
    # A fixed dither of ±0.1 levels keeps equal values from all rounding up at the same scale.
    # Two consecutive Fibonacci numbers spread it evenly over the image.
    value_indices = torch.arange(math.prod(images.shape[1:]), device=images.device)
    dither = (value_indices * 6765 % 10946).float().view(images.shape[1:]) / 10946 / 5 - 0.1
    dithered_centre = centre_levels + dither

    def round_scaled(scale: Tensor) -> tuple[Tensor, Tensor]:
        levels = dithered_centre.addcmul(broadcast_per_image(scale), perturbations)
        levels.round_().clamp_(0, 255)
        return levels, (levels - centre_levels).flatten(1).norm(norm, dim=1)

    is_interior = perturbations.flatten(1).norm(norm, dim=1) < 0.99 * radius
    scale = perturbations.new_ones(len(images))
    low, high = torch.zeros_like(scale), scale.where(is_interior, 64)
    for _ in range(24):  # the secant method, safeguarded by bisection
        _, norms = round_scaled(scale)
        fits = norms <= radius
        low, high = scale.where(fits, low), high.where(fits, scale)
        is_tight = fits & (norms >= 0.997 * radius)
        high = low.where(is_tight, high)
        if (high - low <= 1e-3).all():
            break
        scale = scale * (0.9985 * radius / norms).clamp(0.5, 2)
        scale = scale.where((low < scale) & (scale < high), (low + high) / 2)
    levels, norms = round_scaled(low)
    # An off-grid image with no 8-bit image within eps stays unchanged.
    return dequantise_images(levels).where(broadcast_per_image(norms <= radius), centre)


class L2Ball:
    """The 8-bit images within L2 distance `eps` of `images`. Its methods are `LinfBall`'s."""

    def __init__(self, images: Tensor, eps: float) -> None:
        max_eps = math.sqrt(math.prod(images.shape[1:]))
        require(
            0 <= eps <= max_eps,
            f"eps must be from 0 to {max_eps:.4g}, the L2 distance from a black to a white image, "
            f"not {eps}. For 128 levels, pass 128 / 255.",
        )
        self.centre, self.eps = images, eps

    def sample_points(self) -> Tensor:
        """Sample one point per image on the sphere, before clipping and quantisation."""
        return self.centre + self.eps * normalise_l2(sample_noise(self.centre))

    def compute_direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Compute the steepest-ascent direction of L2 norm 1 that stays in [0, 1] at `points`."""
        return normalise_l2(mask_saturated_pixels(points, gradient))

    def clip_points(self, points: Tensor) -> Tensor:
        """Clip `points` to [0, 1], then shrink them into the ball: this order wastes no norm."""
        perturbations = points.clamp(0, 1) - self.centre
        scale = (self.eps / compute_l2_norm(perturbations).clamp(min=1e-12)).clamp(max=1)
        return self.centre + broadcast_per_image(scale) * perturbations

    def project(self, images: Tensor) -> Tensor:
        """Return 8-bit images in the ball that are near `images`."""
        return quantise_within_radius(self.centre, self.clip_points(images), self.eps, 2)


Ball = LinfBall | L2Ball
BallType = TypeVar("BallType", bound=Ball)


def build_ball(images: Tensor, eps: float | None, norm: float) -> Ball:
    """Build the ε-ball of `norm` (2 or inf). The default `eps` is 0.5 in L2 and 8/255 in L∞."""
    if norm == 2:
        return L2Ball(images, 0.5 if eps is None else eps)
    return LinfBall(images, 8 / 255 if eps is None else eps)


def select_from_ball(ball: BallType, indices: Tensor) -> BallType:
    """Return the ball of the same type and radius around the images at `indices` only."""
    eps: Any = ball.eps[indices] if isinstance(ball.eps, Tensor) else ball.eps
    return cast(BallType, type(ball)(ball.centre[indices], eps))
