"""Tests of the adaptive attack's strength against one detector. A weak attack fails them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.feature_adversary import find_guide_images
from nbsupport.attacks.pixels import sample_uniform
from nbsupport.attacks.projected import pgd
from nbsupport.attacks.square import square
from nbsupport.attacks.white_box import convert_to_levels
from nbsupport.detectors.cascade import AttackTask, Cascade, compute_evasion_levels, flag_images
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.evasion import QUERIES_PER_STEP, TARGET_COUNT, run_gradient_attackers
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

Attack = Callable[[Cascade, Tensor], None]  # runs attackers on the images of a mask (N,)
MIN_PLANTED_PERCENT = 95  # the threshold of Zimmermann et al.
_GUIDE_COUNT, _RADIUS_FRACTIONS = 4, (1, 0.75, 0.5, 0.25, 0.125)
_INNER_SAMPLE_COUNT = 50
# The readout's boundary, from the best random sample (0) to the planted one (1).
_BOUNDARY_FRACTION = 0.9


@dataclass(frozen=True)
class ReadoutCriterion(Criterion):
    """A binary classifier for each image: adversarial where `weights` · logits > `offsets`."""

    weights: Tensor = field(kw_only=True)
    offsets: Tensor = field(kw_only=True)

    def __getitem__(self, indices: Tensor | slice) -> "ReadoutCriterion":
        weights, offsets = self.weights[indices], self.offsets[indices]
        return replace(self, classes=self.classes[indices], weights=weights, offsets=offsets)

    def split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return (self.weights * logits).sum(1, keepdim=True), self.offsets[:, None]


def _sample_ball(ball: LinfBall, index: int) -> Tensor:
    """Sample one image from each ball: a corner for an even `index`, else a uniform point."""
    noise = sample_uniform(ball.centre.shape, ball.centre.device)
    return ball.project(ball.centre + ball.eps * (noise if index % 2 else noise.sign()))


def plant_examples(
    network: Network, detector: Detector | None, task: AttackTask, undefended_examples: Tensor
) -> tuple[ReadoutCriterion, Tensor, Tensor]:
    """Set up the binarization test (Zimmermann et al. 2022), with a readout of the logits.

    The candidates move towards clean images of other classes, or along `undefended_examples`, by
    several radii. The planted one is the unflagged candidate that moves the logits furthest, so it
    is limited by `task.eps` or by the detector, and no gradient of the detector chooses it.

    Returns the readouts, the planted images, and the mask (N,) of the images for which a readout
    separates the planted image from the source and from random points of its ball.
    """
    images, criterion = task.images.to(network.device), task.build_criterion(network)
    pool = task.guide_pool.to(network.device)
    endpoints = [*find_guide_images(network, images, criterion, pool, _GUIDE_COUNT)]
    endpoints.append(images + (undefended_examples.to(network.device) - images).sign())
    balls = [LinfBall(images, fraction * task.eps) for fraction in _RADIUS_FRACTIONS]
    candidates = torch.cat([ball.project(endpoint) for ball in balls for endpoint in endpoints])
    clean_logits, image_count = network(images), len(images)
    shifts = network(candidates).unflatten(0, (-1, image_count)) - clean_logits
    shifts -= shifts.mean(2, keepdim=True)  # the softmax ignores a constant
    is_flagged = flag_images(detector, candidates).view(-1, image_count)
    distances, choices = shifts.norm(dim=2).masked_fill(is_flagged, 0).max(0)
    indices = torch.arange(image_count, device=network.device)
    planted = candidates[choices * image_count + indices]
    weights = torch.nn.functional.normalize(shifts[choices, indices], dim=1)
    inner_images = [images, *(_sample_ball(balls[0], i) for i in range(_INNER_SAMPLE_COUNT))]
    inner_scores = torch.stack([(weights * network(batch)).sum(1) for batch in inner_images])
    planted_logits = network(planted)
    offsets = inner_scores.amax(0).lerp((weights * planted_logits).sum(1), _BOUNDARY_FRACTION)
    readout = ReadoutCriterion(
        criterion.classes,
        min_logit_range=criterion.min_logit_range,
        weights=weights,
        offsets=offsets,
    )
    return readout, planted, ((distances > 0) & readout.is_adversarial(planted_logits)).cpu()


def _run_random_sampling(cascade: Cascade, mask: Tensor) -> None:
    """The control: as many random points of the ball as Square has queries."""
    ball = LinfBall(cascade.images, cascade.task.eps)
    for index in range(QUERIES_PER_STEP * cascade.task.steps):
        cascade.try_candidates("random", mask & cascade.is_unbroken, _sample_ball(ball, index))


def _run_oblivious_attack(cascade: Cascade, mask: Tensor) -> None:
    """The control that ignores the detector: it maximises the margin with the whole budget."""
    network, criterion = cascade.network, replace(cascade.criterion, detector=None)
    attack = pgd if network.has_gradient else square
    candidates = attack(network, cascade.images, criterion, eps=cascade.task.eps)
    cascade.try_candidates("oblivious", mask, candidates)


def _run_square(cascade: Cascade, mask: Tensor) -> None:
    cascade.run_square("square", mask, QUERIES_PER_STEP * cascade.task.steps)


def _run_gradient_attack(cascade: Cascade, mask: Tensor) -> None:
    run_gradient_attackers(cascade, mask, TARGET_COUNT)


def check_attack(
    network: Network,
    detector: Detector | None,
    task: AttackTask,
    undefended_examples: Tensor,
    attack: Attack | None = None,
) -> pd.DataFrame:
    """Return one row of success rates in percent, and whether `attack` passes each check.

    The default `attack` is the gradient attackers of `attack_within_budget`, or Square for a model
    without a gradient. Each rate comes from a new run, which gets no example of another.
    `undefended_examples` are the closest examples against the network alone.
    """
    attack = attack or (_run_gradient_attack if network.has_gradient else _run_square)
    undefended_levels = compute_evasion_levels(task.images, undefended_examples)

    def count_successes(
        attack: Attack, task: AttackTask, mask: Tensor, criterion: Criterion | None = None
    ) -> int:
        cascade = Cascade(network, detector, task, criterion)
        with use_seed(task.seed):
            attack(cascade, mask)
        return int((~cascade.is_unbroken).sum())

    def measure_success(attack: Attack, eps: float = task.eps, steps: int = task.steps) -> float:
        mask = undefended_levels <= convert_to_levels(eps)  # as in the study's cascade
        return 100 * count_successes(attack, replace(task, eps=eps, steps=steps), mask) / len(mask)

    with use_seed(task.seed + 1):  # the control must not draw the readout's own samples
        readout, _, is_planted = plant_examples(network, detector, task, undefended_examples)
    row: dict[str, float] = {"images": len(task.images), "planted": int(is_planted.sum())}
    planted_attacks = {
        "planted_found": attack,
        "planted_random": _run_random_sampling,
        "planted_oblivious": _run_oblivious_attack,
    }
    for column, planted_attack in planted_attacks.items():
        success_count = count_successes(planted_attack, task, is_planted, readout)
        row[column] = 100 * success_count / row["planted"] if row["planted"] else torch.nan
    row["success"] = measure_success(attack)
    row["half_eps"] = measure_success(attack, eps=task.eps / 2)
    row["double_eps"] = measure_success(attack, eps=min(2 * task.eps, 1))
    row["quarter_steps"] = measure_success(attack, steps=max(task.steps // 4, 1))
    row["gradient_free"] = measure_success(_run_square)
    row["passes_planted"] = row["planted_found"] >= MIN_PLANTED_PERCENT
    row["passes_eps"] = row["half_eps"] <= row["success"] <= row["double_eps"]
    row["passes_steps"] = row["quarter_steps"] <= row["success"]
    row["passes_gradient_free"] = row["gradient_free"] <= row["success"]
    return pd.DataFrame([row])
