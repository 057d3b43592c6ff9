"""The feature adversary (Sabour et al. 2016): it imitates a clean image of another class."""

import torch
from torch import Tensor, nn

from nbsupport.attacks.criterion import AttackedDetector, Criterion
from nbsupport.attacks.white_box import DetectorLoss
from nbsupport.errors import InputError
from nbsupport.models.network import Network


def find_guide_images(
    network: Network, images: Tensor, criterion: Criterion, pool: Tensor, count: int = 1
) -> Tensor:
    """Return the L2-nearest images (`count`, N, C, H, W) of `pool` that `criterion` accepts.

    If `pool` has too few of them, its other images follow.
    """
    device = criterion.classes.device
    pool_logits = network(pool).to(device)
    distances = torch.cdist(images.flatten(1), pool.flatten(1)).to(device)
    offset = distances.max() + 1
    for index, image_distances in enumerate(distances):
        image_criterion = criterion[torch.full((len(pool),), index, device=device)]
        image_distances += offset * ~image_criterion.is_adversarial(pool_logits)
    return pool[distances.argsort(1)[:, :count].T.to(pool.device)]


def build_feature_loss(
    network: Network, guide_images: Tensor, detector: AttackedDetector
) -> DetectorLoss:
    """Sum the log squared distances to `guide_images` in pixels, hidden layers and logits.

    The loss needs only the detector's decisions, so it also applies to decision trees and nearest
    neighbours.
    """
    try:
        layers = network.select_default_layers(3)
    except InputError:  # a TorchScript model exposes no layer
        layers = []

    def extract_features(images: Tensor) -> list[Tensor]:
        activations = network.get_activations(images, layers, nn.Flatten(), logits=True)
        return [images.flatten(1), *activations.values()]

    guide_features = extract_features(guide_images)

    def compute_loss(images: Tensor, source_indices: Tensor) -> tuple[Tensor, Tensor]:
        feature_pairs = zip(extract_features(images), guide_features, strict=True)
        squared_distances = torch.stack(
            [
                (features - target_features[source_indices]).square().sum(1)
                for features, target_features in feature_pairs
            ]
        )
        loss = (squared_distances + 1e-12).log().sum(0)
        return loss, torch.from_numpy(detector.flag(images.detach().cpu())).to(images.device)

    return compute_loss
