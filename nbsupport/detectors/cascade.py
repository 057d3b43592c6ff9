"""The adaptive attackers of one detector, each run only on the images that still need it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nbsupport.attacks.apgd_runs import run_apgd
from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.binarisation import run_binarisation_attack
from nbsupport.attacks.criterion import Criterion, estimate_min_logit_range
from nbsupport.attacks.exact_descent import run_exact_descent
from nbsupport.attacks.feature_adversary import build_feature_loss, find_guide_images
from nbsupport.attacks.joint import run_joint_pgd
from nbsupport.attacks.pixels import broadcast_per_image, compute_linf_levels
from nbsupport.attacks.search import Search
from nbsupport.attacks.square import run_square
from nbsupport.attacks.white_box import convert_to_levels, run_orthogonal_pgd
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.squeezing import BINARISED_SIGNAL, list_other_squeezers
from nbsupport.models.network import Network

Examples = dict[str, Tensor]  # by attacker, an image for each source: the source if none was found


@dataclass(frozen=True)
class AttackTask:
    """The 8-bit source `images`, and the attacker's criterion and budget.

    An example must reach one of `target_classes`, or else any class other than its label, within
    the L∞ radius `eps`. `guide_pool` holds clean images, and `steps` is the length of one run.
    `radii` (N,) replaces `eps` with a radius for each image.
    """

    images: Tensor
    labels: Tensor
    guide_pool: Tensor
    eps: float
    steps: int
    target_classes: list[int] | None = None
    seed: int = 0
    radii: Tensor | None = None

    @property
    def budget(self) -> float | Tensor:
        """The L∞ radius of all images, or of each."""
        return self.eps if self.radii is None else self.radii

    def select_images(self, indices: Tensor | slice) -> "AttackTask":
        """Return the same task on the images at `indices`."""
        radii = None if self.radii is None else self.radii[indices]
        return replace(self, images=self.images[indices], labels=self.labels[indices], radii=radii)

    def build_criterion(self, network: Network) -> Criterion:
        """Return the criterion for the classifier alone, on the network's device."""
        classes, device = self.target_classes, network.device
        return Criterion(
            self.labels.to(device),
            target_classes=None if classes is None else torch.tensor(classes, device=device),
            min_logit_range=estimate_min_logit_range(network),
        )


def compute_evasion_levels(images: Tensor, examples: Tensor) -> Tensor:
    """Return each perturbation's L∞ norm in steps of 1/255, or inf where there is none."""
    levels = compute_linf_levels(images, examples)
    return levels.masked_fill(levels == 0, torch.inf)


def flag_images(detector: Detector | None, images: Tensor) -> Tensor:
    """Return the deployed decisions (N,) on the device of `images`. No detector flags nothing."""
    if detector is None or not len(images):
        return images.new_zeros(len(images), dtype=torch.bool)
    return torch.from_numpy(detector.flag(images.cpu())).to(images.device)


class Cascade:
    """Runs attackers by name, and keeps their verified examples and each image's best one.

    Each attacks the images of its `image_mask` (N,). `criterion` replaces the task's.
    """

    def __init__(
        self,
        network: Network,
        detector: Detector | None,
        task: AttackTask,
        criterion: Criterion | None = None,
    ) -> None:
        self.network, self.detector, self.task = network, detector, task
        self.criterion = replace(criterion or task.build_criterion(network), detector=detector)
        self.images = task.images.to(network.device)
        self._examples: Examples = {}
        self.best_images = self.images.clone()
        self._clean_logits = network(self.images)
        self._adversarial_logits, _ = self.criterion.split_logits(self._clean_logits)
        # Shared within `eps`, so that local searches continue from the best flagged candidate.
        self._search = Search(network, self.images, self.criterion)

    @property
    def levels(self) -> Tensor:
        """Each image's smallest evading L∞ norm so far, in steps of 1/255 or inf, on the CPU."""
        return compute_evasion_levels(self.images, self.best_images).cpu()

    @property
    def is_unbroken(self) -> Tensor:
        """Whether each image has no evading example within the task's `eps` yet."""
        return self.levels > convert_to_levels(self.task.budget)

    @property
    def best_candidates(self) -> Tensor:
        """Each image's best example, or else the nearest to one that APGD or Square has seen."""
        is_found = broadcast_per_image(self.levels.isfinite()).to(self.network.device)
        return self.best_images.where(is_found, self._search.best_images)

    @cached_property
    def _ball(self) -> LinfBall:
        eps = self.task.budget
        if isinstance(eps, Tensor):
            eps = broadcast_per_image(eps.to(self.network.device))
        return LinfBall(self.images, eps)

    @cached_property
    def guide_images(self) -> Tensor:
        """For each image, the nearest clean one of an adversarial class, unflagged if possible."""
        pool = self.task.guide_pool.to(self.network.device)
        if (is_accepted := ~flag_images(self.detector, pool)).any():
            pool = pool[is_accepted]
        return find_guide_images(self.network, self.images, self.criterion, pool)[0]

    def collect_examples(self) -> Examples:
        """Return the examples of each attacker that has run, on the CPU."""
        return {name: images.cpu() for name, images in self._examples.items()}

    def _select_indices(self, image_mask: Tensor) -> Tensor:
        """Return the indices of `image_mask`, except where the label is the only target class."""
        is_attackable = self._adversarial_logits.isfinite().any(1)
        return (image_mask.to(self.network.device) & is_attackable).nonzero()[:, 0]

    def _select_targets(self, indices: Tensor, count: int) -> Tensor | None:
        """Return the `count` nearest adversarial classes (n, K), or None if there is no choice.

        The class with the detector's highest threshold is added, since it is the easiest to evade.
        """
        logits = self._adversarial_logits[indices]
        class_count = int(logits.isfinite().sum(1).max())
        if count == 0 or class_count == 1:
            return None
        if self.detector is not None and self.detector.thresholds.max() > self.detector.threshold:
            logit_range = self._clean_logits.max() - self._clean_logits.min()
            logits[:, int(self.detector.thresholds.argmax())] += logit_range
            count += 1
        top_logits, targets = logits.topk(min(count, class_count))
        return targets.where(top_logits.isfinite(), targets[:, :1])

    def _record_examples(self, name: str, indices: Tensor, candidates: Tensor) -> None:
        """Keep the `candidates` that are adversarial and not flagged by the deployed detector."""
        is_evading = self.criterion[indices].is_adversarial(self.network(candidates))
        is_evading[is_evading.clone()] = ~flag_images(self.detector, candidates[is_evading])
        levels = compute_evasion_levels(self.images[indices], candidates)
        for kept in (self._examples.setdefault(name, self.images.clone()), self.best_images):
            kept_levels = compute_evasion_levels(self.images[indices], kept[indices])
            is_closer = is_evading & (levels < kept_levels)
            kept[indices[is_closer]] = candidates[is_closer]

    def _record_and_query(
        self, detector: Detector, indices: Tensor, candidates: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the evasion loss and decisions, and keep the best flagged candidates to resume."""
        self._search.evaluate_candidates(candidates.detach(), indices[positions])
        return detector.compute_evasion_loss(candidates)

    def try_candidates(self, name: str, image_mask: Tensor, candidates: Tensor) -> None:
        """Record those of `candidates`, one for every image, that evade."""
        if len(indices := self._select_indices(image_mask)):
            self._record_examples(name, indices, candidates[indices])

    def run_orthogonal(
        self,
        name: str,
        image_mask: Tensor,
        target_count: int = 0,
        guided: bool = False,
        **options: Any,
    ) -> None:
        """Run `run_orthogonal_pgd` with `options`, whose tensors have a row for every image.

        With `guided`, it is the feature adversary, which starts from the guide images.
        """
        if not len(indices := self._select_indices(image_mask)):
            return
        for key, value in options.items():
            if isinstance(value, Tensor):
                options[key] = value.to(indices.device)[indices]
        if guided and self.detector is not None:
            guides = options["start"] = self.guide_images[indices]
            options["detector_loss"] = build_feature_loss(self.network, guides, self.detector)
        elif "eps" in options and self.detector is not None:
            options["detector_loss"] = partial(self._record_and_query, self.detector, indices)
        candidates = run_orthogonal_pgd(
            self.network,
            self.images[indices],
            self.criterion[indices],
            steps=self.task.steps,
            targets=self._select_targets(indices, target_count),
            **options,
        )
        self._record_examples(name, indices, candidates)

    def run_apgd(self, name: str, image_mask: Tensor, target_count: int = 0) -> None:
        """Run APGD within `eps`: with the cross-entropy, or towards the nearest classes."""
        if not len(indices := self._select_indices(image_mask)):
            return
        run_indices, targets = indices, self._select_targets(indices, target_count)
        if targets is not None:
            run_indices, targets = indices.repeat_interleave(targets.shape[1]), targets.flatten()
        ball, steps = self._ball, self.task.steps
        run_apgd(self._search, ball, run_indices, targets, self._clean_logits, steps, True)
        self._record_examples(name, indices, self._search.best_images[indices])

    def run_joint(self, name: str, image_mask: Tensor, target_count: int) -> None:
        """Run `run_joint_pgd` within `eps`, if the detector has a robust surrogate."""
        if self.detector is None or self.detector.compute_surrogate_logits(self.images[:1]) is None:
            return
        if len(indices := self._select_indices(image_mask)):
            run_joint_pgd(self._search, self._ball, indices, target_count, self.task.steps)
            self._record_examples(name, indices, self._search.best_images[indices])

    def run_binarisation(self, name: str, image_mask: Tensor, target_count: int) -> None:
        """Run `run_binarisation_attack` within `eps`, if the detector binarises images."""
        if self.detector is None or BINARISED_SIGNAL not in self.detector.rule.signals:
            return
        if len(indices := self._select_indices(image_mask)):
            targets, steps = self._select_targets(indices, target_count), self.task.steps
            filters = list_other_squeezers(self.detector.rule)
            run_binarisation_attack(self._search, self._ball, indices, targets, filters, steps)
            self._record_examples(name, indices, self._search.best_images[indices])

    def run_exact_descent(self, name: str, image_mask: Tensor) -> None:
        """Run `run_exact_descent` from the best flagged candidates of the earlier attackers."""
        if len(indices := self._select_indices(image_mask)):
            run_exact_descent(self._search, self._ball, indices, self.task.steps)
            self._record_examples(name, indices, self._search.best_images[indices])

    def run_square(
        self, name: str, image_mask: Tensor, queries: int, eps: float | None = None
    ) -> None:
        """Run Square within the task's `eps`, or from a new start within another `eps`."""
        if not len(indices := self._select_indices(image_mask)):
            return
        search, ball = self._search, self._ball
        if eps is not None:
            search = Search(self.network, self.images, self.criterion)
            ball = LinfBall(self.images, eps)
        run_square(search, ball, indices, queries)
        self._record_examples(name, indices, search.best_images[indices])
