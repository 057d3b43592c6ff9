"""The main results of a run, as files: its tables, its network and its deployed detectors."""

from collections.abc import Mapping

import pandas as pd

from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.registry import DEFAULT_DETECTOR
from nbsupport.evaluation import tables
from nbsupport.evaluation.by_class import (
    summarise_attacks_by_class,
    summarise_by_class,
    summarise_evasions,
)
from nbsupport.evaluation.certificates import check_known_evasions
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.robustness import (
    NO_DETECTOR,
    add_robustness,
    build_image_table,
    summarise_network,
)
from nbsupport.evaluation.tuning import Tuning
from nbsupport.storage import save_file, write_atomically
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.config.settings import TRANSFER_MODEL, Settings
from nbsupport.study.output.detector_files import save_detector
from nbsupport.study.output.directory import RunDirectory
from nbsupport.study.output.latex import format_latex_summary
from nbsupport.study.output.metrics import read_table
from nbsupport.study.output.saved import SavedModel, get_model_file
from nbsupport.study.output.tables import escape_cell, merge_csv, merge_parquet
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.certification import CertificationStage
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.fitting import LOW_FPR, LOW_FPR_DETECTOR, FittingStage
from nbsupport.study.stages.scoring import ScoringStage


class ResultWriter:
    """`saved_tables` has what this object last wrote under each name."""

    def __init__(
        self,
        settings: Settings,
        output: RunDirectory,
        data: DatasetStage,
        classifiers: Mapping[str, ClassifierStage],
        attacks: AttackStage,
        fitting: FittingStage,
        scores: ScoringStage,
        certification: CertificationStage,
    ) -> None:
        self._settings, self._output, self._data = settings, output, data
        self._attacks, self._fitting, self._scores = attacks, fitting, scores
        self._classifiers, self._certification = classifiers, certification
        self.saved_tables: dict[str, pd.DataFrame] = {}

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        notebook_names = [path.stem for path in NOTEBOOK_PATHS.values()]
        row_order = [NO_DETECTOR, *self._fitting.specs, LOW_FPR_DETECTOR, "setup", *notebook_names]
        with self._output.open_file(f"{name}.csv") as path:
            merge_csv(path, table, row_order)
        self.saved_tables[name] = table

    def _save_models(self) -> None:
        dataset = self._data.dataset
        inputs = dataset.images.shape[1], dataset.class_names, dataset.preprocessing
        for key in self._classifiers.keys() - {TRANSFER_MODEL}:  # no detector runs that one
            with self._output.open_file(get_model_file(key)) as path:
                if not path.exists():  # the weights are part of the run's hash
                    save_file(SavedModel(self._classifiers[key].model.state_dict(), *inputs), path)

    def _save_latex_summary(self) -> None:
        with self._output.open_file("summary.tex") as path:
            rows = pd.concat([read_table(path.parent, name) for name in (NO_DETECTOR, "summary")])
            write_atomically(path, format_latex_summary(rows))

    def _add_class_names(self, table: pd.DataFrame) -> pd.DataFrame:
        names = pd.Series(map(escape_cell, self._data.dataset.class_names))
        table = table.copy()
        for column, name_column in (("label", "class"), ("predicted", "predicted_class")):
            if column in table:
                position = list(table.columns).index(column) + 1
                table.insert(position, name_column, table[column].map(names))
        return table

    def _build_tables(
        self,
        judge: Judge,
        rules: Mapping[str, Rule],
        paper_rules: Mapping[str, Rule],
        certified_levels: Mapping[str, pd.Series],
    ) -> dict[str, pd.DataFrame]:
        """Return the tables of these detectors, with any saved results of adaptive attacks."""
        budgets, eps = self._attacks.list_l2_budgets(), self._settings.eps
        attempts = read_table(self._output.path, "white_box_attempts")
        minimal_epsilons = None if attempts.empty else attempts
        images = build_image_table(
            judge,
            rules,
            budgets=budgets,
            eps=eps,
            oblivious_sources=self._attacks.list_fully_attacked_sources(),
            minimal_epsilons=minimal_epsilons,
            certified_levels=certified_levels,
        )
        check_known_evasions(judge, rules, images, minimal_epsilons)
        return {
            "by_image": images,
            "by_attack": tables.summarise_by_attack(judge, rules, paper_rules),
            "by_class": self._add_class_names(summarise_by_class(judge, rules, images)),
            "evasions": self._add_class_names(summarise_evasions(judge, rules, budgets)),
            NO_DETECTOR: summarise_network(judge, images),
            "summary": add_robustness(tables.summary(judge, rules, paper_rules), images),
        }

    def save_results(self, tuning: Tuning) -> pd.DataFrame:
        judge, levels = tuning.judge, self._certification.certify_test_images(tuning)
        detectors = self._scores.defer_deployed(tuning)
        descriptions = [
            (name, self._scores.describe_detector(name, tuning)) for name in tuning.rules
        ]
        results = self._build_tables(judge, tuning.rules, tuning.paper_rules, levels)
        summary = pd.concat([results["summary"], results[NO_DETECTOR]], ignore_index=True)
        if LOW_FPR_DETECTOR in detectors:
            rules = {LOW_FPR_DETECTOR: tuning.rules[DEFAULT_DETECTOR]}
            low_fpr_results = self._build_tables(
                Judge(judge.table, LOW_FPR, judge.suite), rules, rules, levels
            )
            for name, table in low_fpr_results.items():
                results[name] = pd.concat([results[name], table[table.detector != NO_DETECTOR]])
        self._save_models()
        for name in detectors.keys() - self._fitting.plugins.keys():
            save_detector(self._output, name, detectors[name])
        self.save_table(
            "descriptions", pd.DataFrame(descriptions, columns=["detector", "description"])
        )
        with self._output.open_file("scores.parquet") as path:
            merge_parquet(path, judge.table)
        self.save_table("attacks", self._attacks.summarise_attacks())
        self.save_table(
            "attacks_by_class", self._add_class_names(summarise_attacks_by_class(judge))
        )
        for name, table in results.items():
            self.save_table(name, table)
        self._save_latex_summary()
        return summary
