"""The radial power spectrum of images or perturbations."""

import pandas as pd
import torch
from torch import Tensor

BAND_COUNT = 12


def compute_power_spectrum(images: Tensor) -> pd.Series:
    """Compute the mean power of `images` (N, C, H, W), indexed by frequency in cycles per pixel.

    Each image is normalised so that white noise is 1 in every band, and so has equal weight. Its
    mean is removed, since the DC component belongs to no band.
    """
    centred = images - images.mean((2, 3), keepdim=True)
    power = torch.fft.fft2(centred).abs().square().mean(1)
    power = (power / power.mean((1, 2), keepdim=True).clamp(min=1e-20)).mean(0)
    vertical, horizontal = (torch.fft.fftfreq(length) for length in power.shape)
    frequency = torch.hypot(vertical[:, None], horizontal)
    in_range = (frequency > 0) & (frequency <= 0.5)
    band_centres = ((frequency[in_range] * 2 * BAND_COUNT).ceil() - 0.5) / (2 * BAND_COUNT)
    return pd.Series(power[in_range].numpy()).groupby(band_centres.numpy()).mean()
