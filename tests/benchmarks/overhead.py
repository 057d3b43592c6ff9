"""The package's overhead, relative to the model's forward and backward passes."""

from dataclasses import replace
from functools import partial

import torch

import nbsupport
from nbsupport.models.architectures import build_model
from nbsupport.models.network import Network
from nbsupport.models.training import train_classifier
from tests.benchmarks import networks
from tests.benchmarks.timing import time_functions

STEP_COUNT = 40


def _run_gradient_passes(model, images, labels, batch_size, steps=STEP_COUNT):
    """Compute the input gradient of the loss `steps` times, and nothing else."""
    for _ in range(steps):
        for batch, batch_labels in zip(
            images.split(batch_size), labels.split(batch_size), strict=True
        ):
            batch = batch.clone().requires_grad_()
            torch.autograd.grad(
                torch.nn.functional.cross_entropy(model(batch), batch_labels), batch
            )


def _compare_times(name, images, run_measured, run_baseline):
    """Return a row with the time of `run_measured`, and its ratio to that of `run_baseline`."""
    (_, seconds), (_, baseline_seconds) = time_functions(
        run_measured, run_baseline, budget_seconds=4
    )
    ratio = seconds / baseline_seconds
    return {"network": name, "images": len(images), "seconds": seconds, "ratio": ratio}


def benchmark_pgd(study, image_count):
    """Time PGD relative to its forward and backward passes on the unoptimised model."""
    for name, model, images in networks.iterate_networks(study):
        batch_size = (network := Network(model, images)).batch_size
        for subset in (images[:1], images[: 2 * batch_size if batch_size > 4 else batch_size]):
            labels = networks.compute_logits(model, subset, batch_size).argmax(1)
            run_passes = partial(_run_gradient_passes, model, subset, labels, batch_size)
            for attacked_model in (model, network) if len(subset) == 1 else (model,):
                run_measured = partial(
                    nbsupport.attack, "pgd", attacked_model, subset, labels, steps=STEP_COUNT
                )
                yield _compare_times(name, subset, run_measured, run_passes) | {
                    "given_a_network": attacked_model is network
                }


def benchmark_fgsm(study, image_count):
    """Time FGSM relative to its two passes: one for the gradient, and one for the prediction."""

    def run_passes(model, images, labels, batch_size):
        _run_gradient_passes(model, images, labels, batch_size, steps=1)
        networks.compute_logits(model, images, batch_size)

    for name, model, images in networks.iterate_networks(study):
        batch_size = Network(model, images).batch_size
        for subset in (images[:1], images[: len(images) // 2]):
            labels = networks.compute_logits(model, subset, batch_size).argmax(1)
            run_measured = partial(nbsupport.attack, "fgsm", model, subset, labels)
            yield _compare_times(
                name, subset, run_measured, partial(run_passes, model, subset, labels, batch_size)
            )


def benchmark_fused(study, image_count):
    """Time a fused score relative to one forward pass of the unoptimised model."""
    for name, model, images in networks.iterate_networks(study):
        training_images, calibration_images = images.tensor_split(2)
        arguments, surrogate = (model, training_images, calibration_images), False
        if images.shape[-1] <= 64:  # a score's time does not depend on the surrogate's training
            fitted = nbsupport.fit_detector(
                "robust_surrogate", *arguments, method="certified", steps=5
            )
            surrogate = replace(fitted.scorer, robust_rate=1.0)  # `fused` omits a weak one
        detector = nbsupport.fit_detector(*arguments, robust_surrogate=surrogate)
        for subset in (images[:1], training_images):
            run_baseline = partial(
                networks.compute_logits, model, subset, detector.network.batch_size
            )
            yield _compare_times(name, subset, partial(detector.score, subset), run_baseline) | {
                "surrogate": bool(surrogate)
            }


def benchmark_training(study, image_count):
    """Time an epoch of `train_classifier` relative to its forward and backward passes."""
    cnn, options = study.cnn, study.settings.training.model_dump() | {"epochs": 1}
    images, labels = cnn.images("training", 2048), cnn.labels("training")[:2048]
    batch_size = options["batch_size"]

    def run_passes(model):
        for batch, batch_labels in zip(
            images.split(batch_size), labels.split(batch_size), strict=True
        ):
            torch.nn.functional.cross_entropy(model.train()(batch), batch_labels).backward()

    for name, depth in (("simplenet", 7), ("dualpath", 10), ("densenet", 10), ("airbench", 7)):
        model, baseline_model = (
            build_model(name, images.shape[1], 10, depth=depth, width=12) for _ in range(2)
        )
        splits = (images, labels), (images[:batch_size], labels[:batch_size])
        run_measured = partial(
            train_classifier, model, *splits, **options, seed=0, device=torch.device("cpu")
        )
        yield _compare_times(name, images, run_measured, partial(run_passes, baseline_model))
