"""The reference AutoAttack on the images that a run reports as empirically robust.

`python -m tests.benchmarks.certified runs/cifar10` needs `pyautoattack` and notebook 10's results.
"""

from pathlib import Path

import pandas as pd
import torch
import typer
from torch import nn

import nbsupport
from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import compute_logit_range
from nbsupport.detectors.certificate import find_sufficient_values
from nbsupport.study.output.metrics import read_table


def _compute_class_margins(logits):
    """Return each class's logit less the largest other one, with shape (N, classes)."""
    first, second = logits.topk(2).values.split(1, 1)
    return logits - torch.where(logits == first, second, first)


class EvasionClassifier(nn.Module):
    """A classifier that misclassifies exactly where the model does and the detector does not flag.

    The logit of the true class is 0. That of another class k is the minimum of the model's margin
    for k and the surrogate's slack under the threshold of k, so it has a gradient before the
    prediction changes. Where another member flags the image, the evasion loss makes it negative.
    The reference passes no labels, so the true class is that of the nearest of `sources`.
    """

    def __init__(self, detector, sources, labels, target_classes=None):
        super().__init__()
        self.detector, self.sources, self.labels = detector, sources, labels
        self.model = detector.network.copy_model(sources.device).requires_grad_(False)
        signal_names = detector.rule.signals
        (name,) = (name for name in signal_names if name.endswith("surrogate"))
        thresholds = find_sufficient_values(
            lambda signals: detector.rule.score(signals, detector.validation_signals),
            signal_names,
            name,
            detector.thresholds,
        )
        self.thresholds = torch.from_numpy(thresholds).float().to(sources.device)
        classes = range(len(thresholds))
        is_excluded = [index not in (target_classes or classes) for index in classes]
        self.is_excluded = torch.tensor(is_excluded).to(sources.device)
        self.model_scale = compute_logit_range(self.model(sources)).median()
        self.surrogate_scale = compute_logit_range(
            detector.compute_surrogate_logits(sources)
        ).median()

    def forward(self, images):
        margins = _compute_class_margins(self.model(images)) / self.model_scale
        surrogate_margins = _compute_class_margins(self.detector.compute_surrogate_logits(images))
        logits = margins.minimum((self.thresholds + surrogate_margins) / self.surrogate_scale)
        nearest = torch.cdist(images.detach().flatten(1), self.sources.flatten(1)).argmin(1)
        logits = (logits - 10 * self.is_excluded).scatter(1, self.labels[nearest, None], 0)
        if len(indices := (logits > 0).any(1).nonzero()[:, 0]):
            loss, is_flagged = self.detector.compute_evasion_loss(images[indices])
            is_rejected = is_flagged[:, None] & (logits[indices] > 0)
            penalty = -1e-6 - 0.01 * loss.float()[:, None]
            logits = logits.index_put((indices,), penalty.where(is_rejected, logits[indices]))
        return 10 * logits  # about the range of a trained classifier's, for the cross-entropy


def attack_with_reference(classifier, eps, steps=100, queries=5000):
    """Count the sources on which the standard AutoAttack evades, also once rounded to 8 bits."""
    from pyautoattack import AutoAttack  # `make bench` installs it; nothing else needs it

    images, labels = classifier.sources, classifier.labels
    reference = AutoAttack(classifier, norm="Linf", eps=eps, seed=0, device=images.device)
    reference.apgd.n_iter = reference.apgd_targeted.n_iter = reference.fab.n_iter = steps
    reference.square.n_queries = queries
    target_count = min(9, len(classifier.thresholds) - 1)
    reference.apgd_targeted.n_target_classes = reference.fab.n_target_classes = target_count
    examples, _ = reference.run_standard_evaluation(images, labels)

    def count_evasions(batch):
        predicted = classifier.model(batch).argmax(1)
        is_adversarial = (predicted != labels) & ~classifier.is_excluded[predicted]
        return int((is_adversarial.cpu().numpy() & ~classifier.detector.flag(batch.cpu())).sum())

    return {
        "attacked": len(images),
        "broken": count_evasions(examples.detach()),
        "broken_8_bit": count_evasions(LinfBall(images, eps).project(examples.detach())),
    }


def main(
    run_directory: Path,
    detectors: str = "robust_surrogate,fused",
    max_images: int = 1000,
    steps: int = 100,
    queries: int = 5000,
):
    study = nbsupport.Study.open(run_directory)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, by_image = study.cnn.model.to(device), read_table(run_directory, "by_image")
    for name in detectors.split(","):
        sample = by_image[by_image.detector == name].dropna(subset="robust_adaptive")
        sources = torch.tensor(sample.source[sample.robust_adaptive == 1].to_numpy())
        row = {"detector": name, "sample": len(sample), "robust": len(sources)}
        if len(sources := sources[:max_images]):
            path = run_directory / "detectors" / f"{name}.safetensors"
            classifier = EvasionClassifier(
                nbsupport.load_detector(path, model),
                study.cnn.images(sources).to(device),
                study.cnn.labels(sources).to(device),
                study.data.target_classes,
            )
            row |= attack_with_reference(classifier, study.settings.eps, steps, queries)
        print(pd.DataFrame([row]).to_string(index=False), flush=True)


if __name__ == "__main__":
    typer.run(main)
