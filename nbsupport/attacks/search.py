"""The ranking of candidate images, with or without a detector, and a random search on it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nbsupport.attacks.criterion import AttackedDetector, Criterion
from nbsupport.errors import require
from nbsupport.models.network import Network

# A score is one of these offsets, or 0 if not adversarial, plus an arctangent in (-2, 2).
_FLAGGED_OFFSET, _SUCCESS_OFFSET = 4.0, 8.0
_STALL_FACTOR = 3


def _query_detector(
    detector: AttackedDetector, images: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the evasion loss, the decisions and the loss's gradient (0 if none) on `images`."""
    inputs = images.detach().cpu().requires_grad_(with_gradient)
    with torch.set_grad_enabled(with_gradient):
        loss, is_flagged = detector.compute_evasion_loss(inputs)
        gradient = torch.zeros_like(inputs)
        if loss.requires_grad and is_flagged.any():
            (gradient,) = torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)
    require(gradient.sum().isfinite(), "The detector returned NaN or infinite gradients.")
    device = images.device
    return loss.detach().double().to(device), is_flagged.to(device), gradient.to(device)


class Search:
    """Keeps the best candidate of each of `images`, initially the image itself.

    A success ranks above an adversarial candidate that `criterion.detector` flags, and that above
    the rest. Flagged candidates are ordered by the evasion loss, and the others by the margin. So
    the ranking needs no weight between the two, and ignores the scale of the logits. With
    `has_barrier`, flagged candidates are ordered by the evasion loss divided by the margin.
    """

    def __init__(
        self, network: Network, images: Tensor, criterion: Criterion, has_barrier: bool = False
    ) -> None:
        self.network, self.criterion, self.has_barrier = network, criterion, has_barrier
        self.best_images = images.clone()
        self.best_scores = images.new_full((len(images),), -torch.inf, dtype=torch.float64)

    @property
    def is_success(self) -> Tensor:
        """Whether each best candidate (N,) is adversarial and not flagged."""
        return self.best_scores > _SUCCESS_OFFSET - 2

    @property
    def is_flagged(self) -> Tensor:
        """Whether each best candidate (N,) is adversarial but flagged."""
        return (self.best_scores > _FLAGGED_OFFSET - 2) & ~self.is_success

    @property
    def margin_deficits(self) -> Tensor:
        """By how many logits each best candidate (N,) misses the decision boundary, or 0."""
        return -self.best_scores.clamp(-math.pi / 2, 0).tan()

    def find_unsuccessful_indices(self) -> Tensor:
        """Return the indices of the images that have no successful candidate yet."""
        return (~self.is_success).nonzero()[:, 0]

    def score_candidates(
        self,
        indices: Tensor,
        candidates: Tensor,
        logits: Tensor,
        detector_gradient: Tensor | None = None,
    ) -> Tensor:
        """Compute the scores of `candidates` for the images at `indices`, from their `logits`.

        The detector runs on adversarial candidates only. The gradients of its loss are written to
        `detector_gradient`, if that is given.
        """
        criterion = self.criterion[indices]
        margin = criterion.compute_margin(logits)
        is_adversarial = margin > criterion.compute_tolerance(logits)
        scores = margin.double().atan() + _SUCCESS_OFFSET * is_adversarial
        if criterion.detector is None or not is_adversarial.any():
            return scores
        for batch in is_adversarial.nonzero()[:, 0].split(self.network.batch_size):
            loss, is_flagged, gradient = _query_detector(
                criterion.detector, candidates[batch], detector_gradient is not None
            )
            if self.has_barrier:
                loss = loss / margin[batch]
            scores[batch] = torch.where(is_flagged, _FLAGGED_OFFSET - loss.atan(), scores[batch])
            if detector_gradient is not None:
                detector_gradient[batch] = gradient
        return scores

    def record_candidates(self, indices: Tensor, candidates: Tensor, scores: Tensor) -> None:
        """Keep the `candidates` whose `scores` are at least the best. `indices` may repeat.

        Accepting ties lets a search drift across the plateaus of a piecewise constant loss.
        """
        self.best_scores.scatter_reduce_(0, indices, scores, "amax")
        positions = (scores == self.best_scores[indices]).nonzero()[:, 0]
        if len(positions):
            best_positions = torch.zeros_like(self.best_scores, dtype=torch.long)
            best_positions.scatter_reduce_(0, indices[positions], positions, "amax")
            self.best_images[indices[positions]] = candidates[best_positions[indices[positions]]]

    def evaluate_candidates(self, candidates: Tensor, indices: Tensor | None = None) -> None:
        """Score and record `candidates` for the images at `indices`, by default all."""
        if indices is None:
            indices = torch.arange(len(candidates), device=candidates.device)
        scores = self.score_candidates(indices, candidates, self.network(candidates))
        self.record_candidates(indices, candidates, scores)


# (image indices, a copy of their best candidates, which are flagged, query index) -> 8-bit images
Proposal = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def run_random_search(
    search: Search,
    indices: Tensor,
    start_images: Tensor,
    propose_candidates: Proposal,
    queries: int,
    min_queries: int | None = None,
) -> None:
    """Hill-climb from `start_images` for the images at `indices`, and record the ends in `search`.

    Each image stops at its first success, or after `queries` candidates, including its start.
    After `min_queries`, and after each doubling of that, an image also stops if it has stalled:
    its margin is below the best in `search`, and its deficit exceeds 3 times its gain during the
    last doubling. Gains shrink, and 5,000 queries are under 3 doublings of 1,000.
    """
    if not len(indices):
        return
    images, criterion = start_images, search.criterion[indices]
    deficits_to_beat = search.margin_deficits[indices]
    previous_deficits = torch.full_like(deficits_to_beat, torch.inf)
    is_stalled = torch.zeros_like(indices, dtype=torch.bool)
    next_checkpoint = (min_queries or math.inf) / 2
    # Descending the evasion loss alone spends the whole margin, and then stalls at the boundary.
    barrier_end = 0 if criterion.detector is None else 3 * queries // 4
    phases = [(True, range(barrier_end))] if barrier_end else []
    for has_barrier, query_indices in [*phases, (False, range(barrier_end, queries))]:
        local_search = Search(search.network, images, criterion, has_barrier)
        local_search.evaluate_candidates(images)
        for query_index in query_indices[1:]:
            if query_index >= next_checkpoint:
                deficits = local_search.margin_deficits
                is_slow = deficits > _STALL_FACTOR * (previous_deficits - deficits)
                is_stalled |= is_slow & (deficits > deficits_to_beat)
                previous_deficits, next_checkpoint = deficits, 2 * next_checkpoint
            active = (~(local_search.is_success | is_stalled)).nonzero()[:, 0]
            if not len(active):
                break
            best_images = local_search.best_images[active]
            is_flagged = local_search.is_flagged[active]
            candidates = propose_candidates(indices[active], best_images, is_flagged, query_index)
            local_search.evaluate_candidates(candidates, active)
        images = local_search.best_images
    search.record_candidates(indices, images, local_search.best_scores)
