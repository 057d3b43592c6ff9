"""The joint attack, and a radius for each image, on linear models whose optimum is known."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.joint import run_joint_pgd
from nbsupport.attacks.pixels import broadcast_per_image, compute_linf_levels
from nbsupport.attacks.search import Search
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed


class DisagreementDetector:
    """Flags where `surrogate` gives the network's class no lead."""

    def __init__(self, network, surrogate):
        self.network, self.compute_surrogate_logits = network, surrogate

    def compute_evasion_loss(self, images):
        criterion = Criterion(self.network.predict(images), targeted=True)
        loss = -criterion.compute_margin(self.compute_surrogate_logits(images))
        return loss.relu(), loss > 0


def compute_min_eps(image, label, models):
    """Solve the linear programme for the smallest ε at which both models prefer another class."""
    pixels, identity, radii = image.flatten().numpy(), np.eye(64), []
    box = np.c_[np.r_[identity, -identity], -np.ones(128)]
    for target in {0, 1, 2, 3} - {int(label)}:
        rows = np.concatenate([(model[1].weight - model[1].weight[target]) for model in models])
        constraints, limits = np.r_[np.c_[rows, np.zeros(8)], box], np.r_[-rows @ pixels, [0] * 128]
        radii.append(linprog(np.eye(65)[-1], constraints, limits, bounds=(None, None)).fun)
    return min(radii)


@pytest.mark.parametrize(("scale", "offset", "is_possible"), [(1.1, 1, True), (0.95, 0, False)])
def test_joint_attack_evades_from_the_optimal_radius(scale, offset, is_possible, linear):
    model, images, labels = linear
    with use_seed(1):
        surrogate = nn.Sequential(nn.Flatten(), nn.Linear(64, 4, bias=False)).requires_grad_(False)
        noise = torch.randn(4, 64)
    surrogate[1].weight.data = model.requires_grad_(False)[1].weight + noise - noise.mean(1, True)
    pairs = zip(images, labels, strict=True)
    optima = torch.tensor([compute_min_eps(*pair, [model, surrogate]) for pair in pairs])
    levels = (255 * scale * optima.float() + offset).floor() + offset
    images, labels, levels = (values[levels > 0] for values in (images, labels, levels))
    network = Network(model, images)
    criterion = Criterion(labels, detector=DisagreementDetector(network, surrogate))
    search, ball = (
        Search(network, images, criterion),
        LinfBall(images, broadcast_per_image(levels / 255)),
    )
    run_joint_pgd(search, ball, torch.arange(len(images)), target_count=3, steps=40)
    assert len(levels.unique()) > 3
    assert (compute_linf_levels(images, search.best_images) <= levels).all()
    assert search.is_success.tolist() == [is_possible] * len(images)
