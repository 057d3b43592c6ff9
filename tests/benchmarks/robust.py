"""The robust surrogate, its certificate, the adaptive attack and `lid`, on the small ResNet."""

from functools import partial

import nbsupport
from nbsupport.models.network import Network
from tests.benchmarks import networks
from tests.benchmarks.timing import time_functions

SURROGATE_STEPS = 100


def benchmark_robust_detection(study, image_count):
    """Time each call on few images and on many, also in plain forward passes over them."""
    model = networks.train_small_models(study)["small ResNet"]
    training_images, images = study.cnn.images("training"), study.cnn.images("validation")
    network = Network(model, images)
    labels, detectors = network.predict(images), {}

    def fit_detector(name, count, **settings):
        detectors[name] = nbsupport.fit_detector(
            name, model, training_images[:count], study.cnn.images("calibration", 500), **settings
        )

    def attack_detector(count):
        options = {"detector": detectors["fused"], "steps": 20, "candidates": 3}
        nbsupport.attack("apgd", model, images[:count], labels[:count], **options)

    def fit_fused(count):
        fit_detector("fused", count, robust_surrogate=detectors["robust_surrogate"].scorer)
        assert not detectors["fused"].scorer.omission_reason

    def bind_method(name, method):
        return lambda count: getattr(detectors[name], method)(images[:count])

    workloads = {
        f"Fitting `robust_surrogate`, {SURROGATE_STEPS} steps": (
            partial(fit_detector, "robust_surrogate", method="certified", steps=SURROGATE_STEPS),
            (400, 4000),
        ),
        "Its `certify_radius`": (bind_method("robust_surrogate", "certify_radius"), (1, 40)),
        "Fitting `fused`, given that surrogate": (fit_fused, (400, 4000)),
        "Its `score`": (bind_method("fused", "score"), (1, 1000)),
        "Adaptive `apgd` against it, 20 steps": (attack_detector, (1, 20)),
        "Fitting `lid`": (partial(fit_detector, "lid"), (400, 4000)),
        "`score` of `lid`": (bind_method("lid", "score"), (1, 1000)),
    }
    for name, (function, counts) in workloads.items():
        for count in counts:
            batch = training_images[:count]
            run_passes = partial(networks.compute_logits, model, batch, network.batch_size)
            ((_, seconds),) = time_functions(partial(function, count), budget_seconds=1)
            ((_, pass_seconds),) = time_functions(run_passes, budget_seconds=1)
            row = {"work": name, "images": count, "seconds": seconds}
            yield row | {"forward_passes": seconds / pass_seconds}
