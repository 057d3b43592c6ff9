"""Models of the spectrum in an image's flattest blocks, where a perturbation is least masked.

Sensor noise is about white, and compression and rescaling remove high frequencies. A network's
gradient has strong colour at middle frequencies, which flat areas of photographs lack. Networks
are alike in that, so it also reveals examples that were computed on another one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import scipy.fft
import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import LEVEL, quantise_images
from nbsupport.detectors.augmentation import compress_randomly, corrupt_randomly
from nbsupport.detectors.density import ClassGaussians
from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.storage import Stored

MAX_IMAGES = 500
_BATCH_SIZE, _BLOCK_SIZE = 32, 8
_OCTAVES = (0, 1, 1, 2, 2, 3, 3, 3)  # of each DCT frequency along one axis
_OPPONENT_COLOURS = ((1.0, 1.0, 1.0), (1.0, -2.0, 1.0), (1.0, 0.0, -1.0))
_BENIGN_TRANSFORMS = (torch.clone, corrupt_randomly, compress_randomly)
_MIN_LEVELS, _MAX_LEVELS = 2, 10  # the L∞ norms of the fitted perturbations, in steps of 1/255


def _compute_band_energies(images: Tensor) -> Tensor:
    """Return (N, blocks, channels · 9): the mean squared DCT coefficient by pair of octaves."""
    if images.shape[1] == 3:
        colours = F.normalize(images.new_tensor(_OPPONENT_COLOURS), dim=1)
        images = torch.einsum("oc,nchw->nohw", colours, images)
    height, width = (max(_BLOCK_SIZE - side, 0) for side in images.shape[2:])
    blocks = F.pad(images / LEVEL, (0, width, 0, height), mode="replicate")
    blocks = blocks.unfold(2, _BLOCK_SIZE, _BLOCK_SIZE).unfold(3, _BLOCK_SIZE, _BLOCK_SIZE)
    dct = images.new_tensor(scipy.fft.dct(torch.eye(_BLOCK_SIZE).numpy(), axis=0, norm="ortho"))
    energies = (blocks.flatten(4) @ torch.kron(dct, dct).T).square()
    octave_pairs = torch.cartesian_prod(*[torch.tensor(_OCTAVES)] * 2).sort().values
    _, bands = octave_pairs.unique(dim=0, return_inverse=True)
    band_means = F.normalize(F.one_hot(bands)[:, 1:].to(images), p=1, dim=0)  # without the DC term
    return (energies @ band_means).movedim(1, 3).flatten(3).flatten(1, 2)


def compute_flat_spectrum(images: Tensor) -> Tensor:
    """Return (N, channels · 9) log energies, averaged over the blocks by their inverse energy."""
    energies = _compute_band_energies(images)
    weights = F.normalize(1 / (1 + energies.mean(2, keepdim=True)), p=1, dim=1)
    return (weights * energies.log1p()).sum(1)


def _perturb_by_gradient_sign(network: Network, images: Tensor) -> Tensor:
    """Return FGSM examples against the predicted classes, each with a random L∞ norm."""
    _, (gradient,) = network.compute_gradients(
        images.to(network.device),
        lambda logits, _: Criterion(logits.argmax(1)).compute_log_odds(logits),
    )
    levels = torch.randint(_MIN_LEVELS, _MAX_LEVELS + 1, (len(images), 1, 1, 1))
    return quantise_images(images + LEVEL * levels * gradient.sign().cpu())


def _generate_spectra(networks: Sequence[Network], images: Tensor) -> Iterator[Tensor]:
    """Yield the spectra under each benign transform, then of each network's examples."""
    versions = [(transform, images) for transform in _BENIGN_TRANSFORMS]
    versions += [
        (partial(_perturb_by_gradient_sign, network), images[index :: len(networks)])
        for index, network in enumerate(networks)
    ]
    for transform, sources in versions:
        batches = map(convert_images, sources.split(_BATCH_SIZE))
        yield torch.cat([compute_flat_spectrum(transform(batch)) for batch in batches])


class SpectrumModel(Stored):
    """A Gaussian of benign spectra, and a multinomial logistic regression.

    The regression has a class for each benign transform, and then one for each network's examples.
    """

    gaussian: ClassGaussians
    weights: Tensor
    biases: Tensor

    @classmethod
    def fit(cls, networks: Sequence[Network], images: Tensor) -> Self:
        """Fit on the clean `images`, and on examples of those `networks` that have a gradient."""
        from sklearn.linear_model import LogisticRegression  # slow, and scoring does not need it

        networks = [network for network in networks if network.has_gradient]
        spectra = list(_generate_spectra(networks, images[:MAX_IMAGES]))
        labels = torch.repeat_interleave(torch.tensor(list(map(len, spectra))))
        regression = LogisticRegression(C=10, solver="newton-cholesky")
        regression.fit(torch.cat(spectra).double().numpy(), labels.numpy())
        benign = torch.cat(spectra[: len(_BENIGN_TRANSFORMS)])
        return cls(
            ClassGaussians.fit(benign, labels.new_zeros(len(benign)), class_count=1),
            torch.from_numpy(regression.coef_).float().contiguous(),
            torch.from_numpy(regression.intercept_).float(),
        )

    @property
    def has_adversarial_classes(self) -> bool:
        """Whether `compute_log_odds` is defined: a network had a gradient."""
        return len(self.biases) > len(_BENIGN_TRANSFORMS)

    def compute_log_distance(self, spectra: Tensor) -> Tensor:
        """Return the (N,) log squared Mahalanobis distances of `spectra` to the benign ones."""
        labels = torch.zeros(len(spectra), dtype=torch.long)
        return self.gaussian.compute_log_distance(spectra, labels)

    def compute_log_odds(self, spectra: Tensor) -> Tensor:
        """Return the (N,) log odds of the adversarial classes against the benign ones."""
        logits = F.linear(spectra, self.weights, self.biases)
        benign, adversarial = logits.tensor_split([len(_BENIGN_TRANSFORMS)], 1)
        return adversarial.logsumexp(1) - benign.logsumexp(1)
