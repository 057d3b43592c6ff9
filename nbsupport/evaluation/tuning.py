"""Selection of each detector's rule on the tuning split, and its transfer between attacks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import NegativeLogP, Rule
from nbsupport.detectors.deviation import Joint
from nbsupport.detectors.paper_ensembles import is_ensemble
from nbsupport.evaluation.judge import (
    METADATA_COLUMNS,
    OPTIONAL_COLUMNS,
    EvaluationSplit,
    Judge,
    Protocol,
)
from nbsupport.evaluation.rates import compute_harmonic_rate, estimate_harmonic_rate

_NORMALISED_PREFIX = "normalised:"


def evaluate_rules(
    judge: Judge, rules: Sequence[Rule], split: EvaluationSplit, protocol: Protocol = "paper"
) -> pd.DataFrame:
    """Compute each rule's `fp`, `sae`, `harmonic` and per-family rates on `split`."""
    fp = split.fp if protocol == "paper" else split.fp_all
    records = []
    for rule in rules:
        flags = judge.compute_flags(rule, split.signals, protocol)
        records.append([fp(flags), *split.sae.compute_family_rates(flags)])
    table = pd.DataFrame(records, columns=["fp", *split.sae.families])
    table.insert(1, "sae", table[split.sae.families].mean(axis=1))
    table.insert(2, "harmonic", compute_harmonic_rate(table.sae, table.fp))
    return table.assign(rule=rules, members=[len(rule.signals) for rule in rules])


def select_best_rule(rates: pd.DataFrame, family: str = "sae") -> Rule:
    """Select the rule with the best harmonic rate on `family`; on a tie, the smallest, first."""
    objective = compute_harmonic_rate(rates[family], rates.fp).round(9)
    return rates.rule.iloc[np.lexsort((rates.members, -objective))[0]]


def _list_vote_variants(rule: Rule) -> list[Rule]:
    """List a surrogate ensemble at every vote count. Any other `rule` is its only variant."""
    if isinstance(rule, Joint):
        vote, confidence = rule.members
        assert isinstance(vote, Rule)
        return [
            replace(rule, members=(variant, confidence)) for variant in _list_vote_variants(vote)
        ]
    if not is_ensemble(rule):
        return [rule]
    return [replace(rule, votes=votes) for votes in range(1, len(rule.members) + 1)]


def _use_normalised_signals(rule: Rule) -> Rule:
    """Return a rule with the same score, whose votes read precomputed -log p signals."""
    is_vote = type(rule) is Rule and rule.needs_reference and not rule.same_scale
    if is_vote and all(isinstance(member, str) for member in rule.members):
        members = tuple(f"{_NORMALISED_PREFIX}{member}" for member in rule.members)
        return replace(rule, members=members, same_scale=True)
    if isinstance(rule, Joint):
        vote, confidence = rule.members
        assert isinstance(confidence, Rule)
        return replace(rule, members=(vote, _use_normalised_signals(confidence)))
    return rule


class Tuning:
    """Selects each detector's rule once per protocol, by the harmonic rate on the headline suite.

    `candidates` lists each detector's rules, its untuned default first. The default is kept if the
    tuning split has no successful example. No test row is read.
    """

    def __init__(self, judge: Judge, candidates: Mapping[str, Sequence[Rule]]) -> None:
        self.judge = judge
        self.defaults = {name: rules[0] for name, rules in candidates.items()}
        self._candidates = candidates if judge.tuning.sae.families else {}

    @cached_property
    def rated(self) -> dict[str, pd.DataFrame]:
        """Each detector's `evaluate_rules` table on the tuning split, in the paper's protocol."""
        return {
            name: evaluate_rules(self.judge, rules, self.judge.tuning)
            for name, rules in self._candidates.items()
        }

    @cached_property
    def paper_rules(self) -> dict[str, Rule]:
        """Each detector's rule for the paper's protocol."""
        return self.defaults | {name: select_best_rule(rates) for name, rates in self.rated.items()}

    @cached_property
    def rules(self) -> dict[str, Rule]:
        """Each detector's rule for the deployed protocol.

        An ensemble is calibrated as a whole, so every vote count meets the target and competes.
        """
        selected_rules = dict(self.defaults)
        for name, candidates in self._candidates.items():
            variants = [variant for rule in candidates for variant in _list_vote_variants(rule)]
            if len(variants) > 1:
                selected_rules[name] = select_best_rule(self._evaluate_deployed(variants))
        return selected_rules

    def _evaluate_deployed(self, rules: Sequence[Rule]) -> pd.DataFrame:
        """Evaluate `rules` as deployed, normalising each signal once instead of once per rule."""
        table, validation = self.judge.table, self.judge.validation_signals
        is_headline = (table.suite == self.judge.suite) & (table.outcome == "successful")
        is_used = (table.suite == "clean") | is_headline
        table = table[is_used & table.part.isin(["validation", "calibration", "tuning"])]
        fast_rules = [_use_normalised_signals(rule) for rule in rules]
        columns = {}
        for name in {name for rule in fast_rules for name in rule.signals}:
            signal = name.removeprefix(_NORMALISED_PREFIX)
            columns[name] = table[signal].to_numpy()
            if signal != name:
                columns[name] = NegativeLogP(validation[signal])(columns[name])
        metadata = table.filter([*METADATA_COLUMNS, *OPTIONAL_COLUMNS])
        judge = Judge(pd.DataFrame(dict(metadata) | columns), self.judge.fp, self.judge.suite)
        return evaluate_rules(judge, fast_rules, judge.tuning, "deployed").assign(rule=rules)

    def evaluate_transfer(self) -> pd.DataFrame:
        """Compute each detector's test rates when tuned on one attack family, on all and on none.

        Both the selection and the rates follow the paper's protocol.
        """
        test, tables = self.judge.test, []

        @cache
        def compute_interval(rule: Rule) -> dict[str, float]:
            flags = self.judge.flag_test_rows(rule, "paper")
            estimate = estimate_harmonic_rate(
                test.sae.estimate_rate(flags), test.fp.estimate_rate(flags)
            )
            return estimate.build_columns("harmonic")

        for name, rates in self.rated.items():
            families = self.judge.tuning.sae.families
            selected_rules = {family: select_best_rule(rates, family) for family in families}
            selected_rules |= {"all": self.paper_rules[name], "none": self.defaults[name]}
            table = evaluate_rules(self.judge, list(selected_rules.values()), test)
            intervals = pd.DataFrame(map(compute_interval, selected_rules.values()))
            table = table.assign(**intervals, rule=table.rule.map(str))
            tables.append(table.assign(detector=name, tuned_on=list(selected_rules)))
        table = pd.concat(tables, ignore_index=True).drop(columns="members")
        return table.set_index(["detector", "tuned_on"]).reset_index()
