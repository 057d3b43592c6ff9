"""Auto-PGD and AutoAttack (Croce and Hein 2020), which also evade a criterion's detector."""

import math

from torch import Tensor

from nbsupport.attacks.apgd_runs import run_apgd
from nbsupport.attacks.balls import Ball, build_ball
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.joint import run_joint_pgd
from nbsupport.attacks.search import Search
from nbsupport.attacks.square import STANDARD_QUERIES, run_square
from nbsupport.models.network import Network

_RADIUS_FRACTIONS = (1 / 2, 1 / 4, 1 / 8)
_QUERIES_PER_STEP = 5


class _Schedule:
    """Runs APGD in its variants on the images that `search` has no success for yet."""

    def __init__(
        self, network: Network, ball: Ball, criterion: Criterion, steps: int, until_success: bool
    ) -> None:
        self.search, self.ball = Search(network, ball.centre, criterion), ball
        self.steps, self.until_success = steps, until_success
        self.clean_logits = network(ball.centre)
        if until_success:
            self.search.evaluate_candidates(ball.project(ball.centre))

    def _run_in_ball(self, ball: Ball, indices: Tensor, targets: Tensor | None = None) -> None:
        run_apgd(
            self.search, ball, indices, targets, self.clean_logits, self.steps, self.until_success
        )

    def run_joint(self, target_count: int) -> None:
        """Attack the detector's robust surrogate together with the classifier, if it has one."""
        indices = self.search.find_unsuccessful_indices()
        run_joint_pgd(self.search, self.ball, indices, target_count, self.steps)

    def run_cross_entropy(self) -> None:
        """Run APGD once with the cross-entropy."""
        self._run_in_ball(self.ball, self.search.find_unsuccessful_indices())

    def run_targeted_dlr(self, max_target_count: int) -> None:
        """Run APGD with the DLR loss towards each of the top adversarial classes."""
        adversarial_logits, _ = self.search.criterion.split_logits(self.clean_logits)
        target_count = min(max_target_count, adversarial_logits.shape[1] - 1)
        top_logits, top_classes = adversarial_logits.topk(target_count)
        rank = 0
        while rank < target_count and len(indices := self.search.find_unsuccessful_indices()):
            # When few images are left, several targets share a batch.
            ranks = slice(rank, rank + max(1, self.search.network.batch_size // len(indices)))
            targets, is_valid = top_classes[indices, ranks], top_logits[indices, ranks].isfinite()
            self._run_in_ball(
                self.ball, indices[:, None].expand_as(targets)[is_valid], targets[is_valid]
            )
            rank = ranks.stop

    def run_smaller_balls(self) -> None:
        """Attack the adversarial but flagged images again with less of the budget.

        Many detectors flag large perturbations, and APGD starts at the surface of its ball.
        """
        for fraction in _RADIUS_FRACTIONS:
            ball = type(self.ball)(self.ball.centre, fraction * float(self.ball.eps))
            self._run_in_ball(ball, self.search.is_flagged.nonzero()[:, 0])


def apgd(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float | None = None,
    norm: float = math.inf,
    loss: str = "ce",
    steps: int = 100,
    restarts: int = 1,
    candidates: int = 9,
) -> Tensor:
    """Run PGD with momentum and a self-adjusting step size, within `eps` in the L2 or L∞ `norm`.

    `loss` is "ce", the cross-entropy, or "dlr", the targeted DLR loss with one run for each of the
    `candidates` top wrong classes. A run has `steps` steps, and an image without a success gets up
    to `restarts` random starts. The result is the iterate with the highest margin.

    With a detector, an image stops at its first evading iterate. One that stays flagged is attacked
    again in smaller balls, and then by a short Square search, which needs no detector gradient.
    A detector's robust surrogate is also attacked directly, towards `candidates` classes.
    """
    ball, is_adaptive = build_ball(images, eps, norm), criterion.detector is not None
    schedule = _Schedule(network, ball, criterion, steps, until_success=is_adaptive)
    for _ in range(restarts):
        if loss == "ce":
            schedule.run_cross_entropy()
        else:
            schedule.run_targeted_dlr(candidates)
    schedule.run_joint(candidates)
    schedule.run_smaller_balls()
    search = schedule.search
    run_square(search, ball, search.is_flagged.nonzero()[:, 0], _QUERIES_PER_STEP * steps)
    return search.best_images


def autoattack(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float | None = None,
    norm: float = math.inf,
    steps: int = 100,
    candidates: int = 9,
    queries: int = STANDARD_QUERIES,
    min_queries: int = 1000,
) -> Tensor:
    """Run `apgd` with each loss and then `square`, each on the images that are left.

    Every image stops at its first success. The standard sequence's FAB is omitted. Square is there
    for models whose gradients mislead, so after `min_queries` it drops the images on which it has
    stalled behind APGD.
    """
    ball = build_ball(images, eps, norm)
    schedule = _Schedule(network, ball, criterion, steps, until_success=True)
    schedule.run_cross_entropy()
    schedule.run_targeted_dlr(candidates)
    schedule.run_joint(candidates)
    schedule.run_smaller_balls()
    search = schedule.search
    run_square(search, ball, search.find_unsuccessful_indices(), queries, min_queries)
    return search.best_images
