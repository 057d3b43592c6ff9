"""Local intrinsic dimensionality (Ma et al. 2018): a detector that is trained on attacks.

The paper estimates LID within each minibatch. Here the neighbours come from a fixed sample of
clean images, so that an image's score does not depend on its batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbsupport.attacks import attack
from nbsupport.attacks.pixels import convert_to_pixels, quantise_images
from nbsupport.detectors.batch import ImageBatch, centre_logits, map_image_batches
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer, check_integer
from nbsupport.detectors.subset_scanning import sample_units
from nbsupport.errors import require
from nbsupport.inputs import Array, convert_images
from nbsupport.models.network import LOGITS, Network

MAX_REFERENCE_IMAGES = 1000
MAX_EXAMPLES = 2000  # of each of the regression's two classes
MAX_GENERATED_EXAMPLES = 500
MAX_UNITS = 4096  # a wider layer is represented by a fixed random sample of its units
_LAYER_COUNT = 10  # the paper reads every layer
_NOISE_SIGMA = 8 / 255
_TRAINING_ATTACKS: list[tuple[str, dict[str, Any]]] = [
    ("deepfool", {}),
    ("pgd", {"eps": 8 / 255, "step": 2 / 255, "steps": 10}),
    ("pgd", {"eps": 32 / 255, "step": 8 / 255, "steps": 10}),
    ("fgsm", {"eps": 32 / 255}),
]
_GRADIENT_FREE_ATTACKS = [("square", {"eps": eps, "queries": 50}) for eps in (32 / 255, 0.3)]


def estimate_lid(activations: Tensor, reference: Tensor, neighbour_count: int) -> Tensor:
    """Return the (N,) maximum-likelihood estimates -1 / mean(log(rᵢ / rₖ)).

    r₁ to rₖ are the distances from a row of `activations` (N, units) to its k = `neighbour_count`
    nearest rows of `reference` (M, units).
    """
    # In float32, the matrix product inside `cdist` loses the small distances.
    distances = torch.cdist(activations.double(), reference.double())
    nearest = distances.topk(neighbour_count, largest=False).values + 1e-12
    # The bounds keep the estimate finite for a reference image, and for equidistant neighbours.
    ratios = (nearest / nearest[:, -1:]).clamp(min=1e-3)
    return -1 / ratios.log().mean(1).clamp(max=-1e-3)


def _summarise_layer(activations: Tensor) -> Tensor:
    return sample_units(activations, MAX_UNITS)


def _get_representations(batch: ImageBatch, layers: Sequence[str]) -> dict[str, Tensor]:
    """Return the (N, units) inputs of `layers`, and the centred logits under `LOGITS`."""
    activations = batch.get_activations(layers, _summarise_layer)
    return activations | {LOGITS: centre_logits(batch.logits)}


def _compute_features(
    batch: ImageBatch, references: dict[str, Tensor], neighbour_count: int
) -> Tensor:
    """Return the LID estimates at the layers of `references`, with shape (N, layers)."""
    activations = _get_representations(batch, [layer for layer in references if layer != LOGITS])
    estimates = [
        estimate_lid(activations[layer], reference, neighbour_count)
        for layer, reference in references.items()
    ]
    return torch.stack(estimates, 1)


class LocalIntrinsicDimensionality(Scorer, tag="LID"):
    """Scores the log odds of a logistic regression on the layers' LID estimates."""

    references: dict[str, Tensor]  # layer -> the (images, units) activations of the clean sample
    neighbour_count: int
    weights: Tensor
    bias: float

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule(("lid",))]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        features = _compute_features(batch, self.references, self.neighbour_count)
        return [features @ self.weights + self.bias]


def generate_examples(network: Network, images: Tensor) -> Tensor:
    """Attack an equal part of `images` with each attack, and return the successes as uint8."""
    attacks = _TRAINING_ATTACKS if network.has_gradient else _GRADIENT_FREE_ATTACKS
    examples, parts = [], images.tensor_split(min(len(attacks), len(images)))
    for (name, settings), sources in zip(attacks, parts, strict=False):
        seed = int(torch.randint(2**31, ()))
        result = attack(name, network, sources, network.predict(sources), seed=seed, **settings)
        examples.append(convert_to_pixels(result.images[result.fooled]))
    require(
        sum(map(len, examples)),
        f"No attack succeeded on {len(images)} training images, so lid has no adversarial "
        "examples to learn from. Pass them as adversarial_images.",
    )
    return torch.cat(examples)


def fit(
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    adversarial_images: Array | None = None,
    layers: Sequence[str] | None = None,
    neighbours: int = 20,
    reference_size: int = 100,
) -> LocalIntrinsicDimensionality:
    """Train a logistic regression to separate `adversarial_images` from clean and noisy images.

    Without `adversarial_images`, DeepFool, PGD and FGSM generate them from the clean images, or
    Square if the model has no gradient. The first `reference_size` of the `training` images are
    the reference sample.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    check_integer("reference_size", reference_size, 2, MAX_REFERENCE_IMAGES)
    check_integer("neighbours", neighbours, 2, reference_size)
    layers = network.resolve_layer_names(layers or network.select_default_layers(_LAYER_COUNT))
    reference_images = convert_images(training[:reference_size])
    # A reference image is its own nearest neighbour, so it is not a typical clean image.
    clean_images = validation[:MAX_EXAMPLES]
    extra_images = training[reference_size:][: MAX_EXAMPLES - len(clean_images)]
    clean_images = torch.cat([clean_images, extra_images])
    if adversarial_images is None:
        examples = generate_examples(network, clean_images[:MAX_GENERATED_EXAMPLES])
    else:
        examples = network.validate_images(adversarial_images)
        examples = examples[torch.randperm(len(examples))[:MAX_EXAMPLES]]
    references = _get_representations(ImageBatch(network, reference_images), layers)
    neighbour_count = min(int(neighbours), len(reference_images))

    def compute_features(batch: ImageBatch) -> list[Tensor]:
        return [_compute_features(batch, references, neighbour_count)]

    def compute_negative_features(batch: ImageBatch) -> list[Tensor]:
        noisy_images = quantise_images(batch.images + _NOISE_SIGMA * torch.randn_like(batch.images))
        return compute_features(batch) + compute_features(ImageBatch(network, noisy_images))

    [positives] = map_image_batches(compute_features, network, examples)
    negatives = map_image_batches(compute_negative_features, network, clean_images)
    features = torch.cat([positives, *negatives]).numpy()
    is_adversarial = (torch.arange(len(features)) < len(positives)).numpy()
    scaler = StandardScaler().fit(features)
    regression = LogisticRegression(class_weight="balanced", max_iter=1000)
    regression.fit(scaler.transform(features), is_adversarial)
    weights = regression.coef_[0] / scaler.scale_
    bias = float(regression.intercept_[0] - weights @ scaler.mean_)
    return LocalIntrinsicDimensionality(references, neighbour_count, torch.tensor(weights), bias)
