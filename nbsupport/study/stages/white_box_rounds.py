"""The order of the adaptive attack on several detectors, which share their examples."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nbsupport.attacks.white_box import convert_to_levels
from nbsupport.detectors.cascade import AttackTask, Examples, compute_evasion_levels, flag_images
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.evasion import (
    attack_within_budget,
    search_minimal_examples,
    select_closest,
    select_transferred_examples,
)
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.models.network import Network
from nbsupport.study.keys import Lazy, compute_key
from nbsupport.study.stages.cache import Cache

Detectors = dict[str, Lazy[Detector] | None]  # None for NO_DETECTOR


class Rounds:
    """Attacks all `detectors` in rounds. After each, every detector is tried on every example."""

    def __init__(
        self, cache: Cache, network: Lazy[Network], detectors: Detectors, task: AttackTask
    ) -> None:
        self._cache, self._network, self._detectors = cache, network, detectors
        self._task, self._lazy_task = task, Lazy(compute_key(task), lambda: task)
        self.examples: dict[str, Examples] = {name: {} for name in detectors}
        self._unshared: list[Tensor] = []

    def _select_best(self, name: str) -> Tensor:
        return select_closest(self._task.images, self.examples[name].values())

    def _compute_levels(self, name: str) -> Tensor:
        return compute_evasion_levels(self._task.images, self._select_best(name))

    def _add_examples(self, name: str, examples: Examples) -> None:
        for attacker, images in examples.items():
            previous = self.examples[name].get(attacker, images)
            self.examples[name][attacker] = select_closest(self._task.images, [previous, images])

    def _defer_attack(
        self, name: str, function: Callable[..., Examples], *arguments: Any
    ) -> Lazy[Examples]:
        inputs = self._network, self._detectors[name], self._lazy_task, *arguments
        return self._cache.defer(f"white-box-{name}", function, *inputs)

    def _run_attacks(self, attacks: dict[str, Lazy[Examples]], label: str) -> None:
        results = self._cache.load_all(attacks.values(), label)
        for name, examples in zip(attacks, results, strict=True):
            self._add_examples(name, examples)
            self._unshared += examples.values()

    def _search_minimal_examples(self, names: list[str], *arguments: Any) -> None:
        attacks = {
            name: self._defer_attack(name, search_minimal_examples, *arguments) for name in names
        }
        self._run_attacks(attacks, "Smallest ε")

    def _share_examples(self) -> None:
        unshared, self._unshared = self._unshared, []
        candidates, entries = Lazy(compute_key(unshared), lambda: unshared), []
        for name, detector in self._detectors.items():
            inputs = detector, self._task.images, self._select_best(name), candidates
            entries.append(
                self._cache.defer(f"borrowed-{name}", select_transferred_examples, *inputs)
            )
        results = self._cache.load_all(entries, "Borrowing")
        for name, borrowed in zip(self._detectors, results, strict=True):
            self._add_examples(name, {"borrowed": borrowed})

    def _find_robust_images(self, name: str) -> Tensor:
        """Mask the images that are neither evaded within `eps`, nor flagged when clean."""
        inputs = self._detectors[name], self._task.images
        is_flagged = self._cache.defer(f"flags-{name}", flag_images, *inputs).load()
        return (self._compute_levels(name) > convert_to_levels(self._task.eps)) & ~is_flagged

    def _attack_robust_images(
        self, names: list[str], is_long: bool, skipped: Tensor | None = None
    ) -> None:
        attacks = {}
        for name in names:
            is_pending = self._find_robust_images(name)
            if name != NO_DETECTOR:  # an example must first be adversarial
                is_pending &= ~self._find_robust_images(NO_DETECTOR)
            if skipped is not None:
                is_pending &= ~skipped
            if is_pending.any():
                attacks[name] = self._defer_attack(name, attack_within_budget, is_pending, is_long)
        self._run_attacks(attacks, "Within ε")

    def _rate_detector(self, name: str) -> tuple[int, float]:
        mean_level = self._compute_levels(name).clamp(max=256).mean()
        return int(self._find_robust_images(name).sum()), float(mean_level)

    def run_rounds(self, oblivious_examples: list[Tensor], certified: Mapping[str, Tensor]) -> None:
        """`certified` masks, by detector, the images on which the long attack cannot succeed.

        The other rounds attack those too, and so test their certificates.
        """
        names = [name for name in self._detectors if name != NO_DETECTOR]
        self._search_minimal_examples([NO_DETECTOR])
        self._add_examples(
            NO_DETECTOR, {"borrowed": select_closest(self._task.images, oblivious_examples)}
        )
        self._attack_robust_images([NO_DETECTOR], is_long=True)
        self._search_minimal_examples(names, self._compute_levels(NO_DETECTOR))
        self._unshared += oblivious_examples
        self._share_examples()
        self._attack_robust_images(names, is_long=False)
        self._share_examples()
        # A long attack may move another detector to the top, which then gets one too.
        finished_names = set()
        while names and (best_name := max(names, key=self._rate_detector)) not in finished_names:
            self._attack_robust_images([best_name], is_long=True, skipped=certified[best_name])
            self._share_examples()
            finished_names.add(best_name)
