"""Three experiments for docs/results.md, on why our rates differ from the surrogate paper's.

They are descriptive: no default of the study depends on their results.
"""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
import torch
import typer
from sklearn.calibration import CalibratedClassifierCV
from sklearn.svm import SVC
from torch import Tensor

from nbsupport import Study
from nbsupport.detectors.calibration import PREDICTED, Rule
from nbsupport.detectors.deviation import MEASURES, SURROGATE_DETECTORS, Deviation
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.tables import summary
from nbsupport.surrogates import fit_surrogates
from nbsupport.surrogates.features import compute_logits_and_activations
from nbsupport.surrogates.svm import SVMClassifier

RESULTS_DIRECTORY = Path(__file__).parent
DEEP_MODEL_SETTINGS = {"model.depth": 22, "model.width": 4}
LARGE_FIT_SIZE = 15_000
PAPER_DETECTORS = list(SURROGATE_DETECTORS)[:3]
app = typer.Typer(add_completion=False)


def _save_tables(tables: list[pd.DataFrame], name: str) -> None:
    """Concatenate `tables`, drop empty columns, and publish the result as `name`.csv."""
    table = pd.concat(tables).dropna(axis=1, how="all")
    table.to_csv(RESULTS_DIRECTORY / f"{name}.csv", index=False, float_format="%.6g")


@app.command("depth")
def compare_depths() -> None:
    """Compare shallow and deep DualPath at matched parameter counts, for three seeds."""
    tables = []
    for seed in range(3):
        for variant, size in (("shallow", {}), ("deep", DEEP_MODEL_SETTINGS)):
            study = Study("depth", {"name": f"depth_{variant}_{seed}", "seed": seed, **size})
            tuning = study.scores.tune_detectors([*PAPER_DETECTORS, "max_softmax"])
            test = tuning.judge.test
            metadata = study.settings.model.model_dump(include={"depth", "width"}) | {
                "seed": seed,
                "parameters": sum(tensor.numel() for tensor in study.cnn.model.parameters()),
                "accuracy": 100 * len(test.fp.rows) / len(test.fp_all.rows),
            }
            tables.append(
                summary(tuning.judge, tuning.rules, tuning.paper_rules).assign(**metadata)
            )
    _save_tables(tables, "depth")


def _build_judge(study: Study, compute_signals: Callable[[Tensor], Mapping[str, object]]) -> Judge:
    """Return a `Judge` of `compute_signals` on the run's clean images and its 23 attacks."""
    image_sets = study.scores.list_image_sets(["paper"])
    tables = [rows.assign(**compute_signals(images.load())) for rows, images in image_sets]  # type: ignore[arg-type]
    return Judge(pd.concat(tables, ignore_index=True), study.settings.fp)


@app.command("svm")
def compare_svms(profile: str) -> None:
    """Evaluate a single SVM on the activations, by kernel width and calibration method."""
    study = Study(profile)
    cnn, features = study.cnn, study.fitting.get_surrogates("pca64").features

    def extract_features(images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the PCA features of `images`, and the CNN's class probabilities."""
        logits, activations = compute_logits_and_activations(cnn.network, images)
        return features(images, activations), logits.double().softmax(1)

    training_features, training_probabilities = extract_features(
        cnn.images("training", study.settings.surrogates.fit_size)
    )
    validation_features, validation_probabilities = extract_features(cnn.images("validation"))
    labels, models = training_probabilities.argmax(1), {}
    for gamma in (0.25, 0.5, 1, 2, 4, 8):
        svm = SVMClassifier.fit(training_features, labels, c=10, gamma=gamma)
        svm = svm.calibrate_probabilities(validation_features, validation_probabilities.argmax(1))
        models[f"ours {gamma}"] = svm.predict_proba
    with warnings.catch_warnings(action="ignore"):  # `probability` is deprecated
        baselines = {
            "libsvm 1": SVC(C=10, probability=True, random_state=0).fit(training_features, labels),
            "one-against-rest 1": CalibratedClassifierCV(SVC(C=10), ensemble=False).fit(
                training_features.numpy(), labels.numpy()
            ),
        }

    def compute_signals(images: Tensor) -> dict[str, object]:
        inputs, cnn_probabilities = extract_features(images)
        surrogate_probabilities = {name: model(inputs) for name, model in models.items()}
        surrogate_probabilities |= {
            name: torch.tensor(model.predict_proba(inputs.numpy()))
            for name, model in baselines.items()
        }
        return {
            f"{measure}/{name}": MEASURES[measure](cnn_probabilities, probabilities).numpy()
            for measure in MEASURES
            for name, probabilities in surrogate_probabilities.items()
        }

    judge = _build_judge(study, compute_signals)
    _save_tables(
        [
            summary(
                judge,
                {name: Rule((name,)) for name in judge.validation_signals if name != PREDICTED},
            )
        ],
        f"{profile}/svm",
    )


@app.command("subsample")
def compare_fit_sizes(profile: str) -> None:
    """Refit the selected ensembles with the same hyperparameters and more training images."""
    study = Study(profile)
    cnn, tuning = study.cnn, study.scores.tune_detectors(PAPER_DETECTORS)
    signal_names = sorted({name for rule in tuning.rules.values() for name in rule.signals})
    scorers = []
    for space in sorted({name.split("/")[1] for name in signal_names}):
        names = [name for name in signal_names if name.split("/")[1] == space]
        members = sorted({name.split("/")[2] for name in names})
        images = cnn.images("training", LARGE_FIT_SIZE), cnn.images("validation")
        ensemble = fit_surrogates(
            cnn.network,
            *images,
            space,
            members,
            study.fitting.get_surrogates(space).get_best_parameter_grids(),
        )
        scorers.append((Deviation(ensemble), names))

    def compute_signals(images: Tensor) -> dict[str, object]:
        scorer_signals = (
            scorer.compute_signals_batched(cnn.network, images, names) for scorer, names in scorers
        )
        return {name: values for signals in scorer_signals for name, values in signals.items()}

    judges = {
        study.settings.surrogates.fit_size: tuning.judge,
        LARGE_FIT_SIZE: _build_judge(study, compute_signals),
    }
    _save_tables(
        [summary(judge, tuning.rules).assign(fit_size=size) for size, judge in judges.items()],
        f"{profile}/subsample",
    )


if __name__ == "__main__":
    app()
