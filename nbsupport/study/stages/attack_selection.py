"""The attacks that a profile requests, and those of them that its data and network allow."""

import math
from collections.abc import Sequence

from nbsupport.attacks.engines import needs_gradient
from nbsupport.attacks.suites import AttackVariant
from nbsupport.attacks.transfer import MIN_TRANSFER_SIDE
from nbsupport.errors import get_choice, require
from nbsupport.study.config.settings import Settings
from nbsupport.study.config.suites import SUITES
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage


class AttackSelection:
    """`variants` has every attack of every suite by name, and `suite_names` the suite of each."""

    def __init__(self, settings: Settings, data: DatasetStage, cnn: ClassifierStage) -> None:
        self._settings, self._data, self._cnn = settings, data, cnn
        self.variants: dict[str, AttackVariant] = {}
        self.suite_names: dict[str, str] = {}
        for suite_name, suite in SUITES.items():
            for variant in suite.build_variants(settings):
                require(
                    variant.name not in (*self.variants, "clean"),
                    f"attacks.{suite_name}: the name {variant.name} is taken. Choose another.",
                )
                self.variants[variant.name], self.suite_names[variant.name] = variant, suite_name
        self._requested = self._list_requested_names()

    def _list_requested_names(self) -> list[str]:
        """Apply `attacks.suites` and `attacks.only`, which leaves implicit and benign suites be."""
        attacks = self._settings.attacks
        for suite_name in attacks.suites:
            get_choice(SUITES, suite_name, "suite in attacks.suites named")
        names = [
            name
            for name, suite_name in self.suite_names.items()
            if suite_name in attacks.suites or SUITES[suite_name].is_implicit
        ]
        for name in attacks.only:
            own_suite = get_choice(self.suite_names, name, "attack in attacks.only named")
            require(name in names, f"attacks.only has {name}: add {own_suite} to attacks.suites.")
        for name in attacks.max_images:
            get_choice(self.suite_names, name, "attack in attacks.max_images named")

        def is_selected(name: str) -> bool:
            suite = SUITES[self.suite_names[name]]
            return name in attacks.only or not attacks.only or suite.is_implicit or suite.is_benign

        return list(filter(is_selected, names))

    @property
    def headline_suite(self) -> str:
        """The first suite that has an attack to run."""
        suites = [self.suite_names[name] for name in self.list_attacks()]
        attack_suites = [suite for suite in suites if not SUITES[suite].is_benign]
        require(
            attack_suites,
            "attacks.suites and attacks.only leave no attack that this network and data can take. "
            + " ".join(f"{name}: {reason}." for name, reason in self.list_skipped().items()),
        )
        return attack_suites[0]

    def _find_exceeded_limit(self, name: str) -> str | None:
        variant, image_shape = self.variants[name], self._data.image_shape
        if reason := self._data.find_exceeded_size_limit(variant.max_image_values):
            return reason
        trains_source = variant.engine == "transfer" and not self._settings.standard.transfer_model
        if trains_source and min(image_shape[1:]) < MIN_TRANSFER_SIDE:
            return f"its source network needs images of at least {MIN_TRANSFER_SIDE} pixels a side"
        if needs_gradient(variant) and not self._cnn.has_gradient:
            return "the network has no gradient"
        return None

    def list_skipped(self) -> dict[str, str]:
        """Return the reason for each requested attack that this data or network rules out."""
        reasons = {name: self._find_exceeded_limit(name) for name in self._requested}
        return {name: reason for name, reason in reasons.items() if reason}

    def list_attacks(self, suites: Sequence[str] | None = None) -> list[str]:
        """Return the attacks of `suites`, or else of the profile, that are within their limits."""
        names = self._requested
        if suites is not None:
            names = [name for name, suite_name in self.suite_names.items() if suite_name in suites]
        return [name for name in names if not self._find_exceeded_limit(name)]

    def list_l2_budgets(self) -> dict[str, float]:
        """Return the L2 norm within which each attack counts towards `robust_oblivious`.

        An unbounded attack succeeds on any network, and is easier to detect on a robust one.
        """
        return {
            name: self._settings.standard.l2_eps if self.variants[name].is_unbounded else math.inf
            for name in self.list_attacks()
            if not SUITES[self.suite_names[name]].is_benign
        }

    def list_fully_attacked_sources(self) -> list[int]:
        """Return the test images that `attacks.max_images` withholds from no attack."""
        limits = self._settings.attacks.max_images
        counts = [limits[name] for name in self.list_l2_budgets() if name in limits]
        return self._cnn.get_correct_indices("test")[: min(counts, default=None)].tolist()

    def list_splits(self, name: str) -> list[str]:
        """Return the splits that the attack is run on."""
        is_tuned_on = SUITES[self.suite_names[name]].is_tuned_on
        has_tuning_images = is_tuned_on and len(self._data.splits["tuning"]) > 0
        if has_tuning_images and len(self._cnn.get_correct_indices("tuning")):
            return ["tuning", "test"]
        return ["test"]
