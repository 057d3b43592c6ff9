"""Scaling of time and memory with the image count, on a small ResNet at 32×32."""

from functools import partial

import nbsupport
from nbsupport.detectors import DETECTORS
from tests.benchmarks import networks
from tests.benchmarks.timing import measure_command, time_functions

# The scoring time does not depend on the number of training steps.
SHORT_FIT_SETTINGS = {name: {"steps": 20} for name in ("magnet", "pixeldefend", "robust_surrogate")}
ATTACK_WORKLOADS = {  # each attack's settings, and its maximum image count
    "fgsm": ({}, 10_000),
    "pgd": ({}, 1000),
    "jsma": ({"gamma": 0.02}, 1000),
    "deepfool": ({"steps": 10}, 1000),
    "cw": ({"steps": 40}, 1000),
    "universal": ({"inner": "fgsm", "passes": 1}, 10_000),
}
SCRIPT = """
import nbsupport, torch
from tests.benchmarks import networks
model, images = networks.build_untrained_resnet(32, 10_000)
detector = nbsupport.fit_detector(model, images[:200], images[200:400])
x = images[:{image_count}]
{call}
"""


def _measure_scaling(function, max_count):
    """Time `function(n)` for n = 1, `max_count` / 10 and `max_count` images."""
    calls = (partial(function, size) for size in (1, max_count // 10, max_count))
    single_seconds, tenth_seconds, full_seconds = (
        seconds for _, seconds in time_functions(*calls, budget_seconds=4)
    )
    return {
        "one_image_ms": 1000 * single_seconds,
        "images": max_count,
        "ms_per_image": 1000 * full_seconds / max_count,
        "ratio_to_a_tenth": full_seconds / tenth_seconds,
    }


def benchmark_detectors(study, image_count):
    """Time each detector's fit, and its scoring at three image counts."""
    model, images = networks.build_untrained_resnet(32, 10_000)
    for name in DETECTORS:
        fit = partial(nbsupport.fit_detector, name, model, images[:1000], images[1000:1200])
        ((detector, seconds),) = time_functions(
            partial(fit, **SHORT_FIT_SETTINGS.get(name, {})), budget_seconds=0
        )
        is_slow = name in ("pixeldefend", "feature_squeezing")
        max_count = 1000 if is_slow else 10_000
        row = {
            "detector": f"`{name}`",
            "fit_seconds": None if name in SHORT_FIT_SETTINGS else seconds,
        }
        yield row | _measure_scaling(
            lambda size, score=detector.score: score(images[:size]), max_count
        )


def benchmark_attacks(study, image_count):
    """Time each attack at three image counts."""
    model, images = networks.build_untrained_resnet(32, 10_000)
    labels = networks.compute_logits(model, images, 50).argmax(1)

    def run_attack(name, settings, size):
        attack_inputs = {"fit_images": images[:200]} if name == "universal" else {}
        nbsupport.attack(name, model, images[:size], labels[:size], **settings, **attack_inputs)

    for name, (settings, max_count) in ATTACK_WORKLOADS.items():
        yield {"attack": f"`{name}`"} | _measure_scaling(
            partial(run_attack, name, settings), max_count
        )


def benchmark_memory(study, image_count):
    """Measure peak RSS for 1,000 and 10,000 images. An attack's result grows by 105 MB."""
    format_attack = "nbsupport.attack({!r}, model, x, torch.zeros(len(x), dtype=int), {})".format
    calls = {
        "a fused score": "detector.score(x)",
        "pgd": format_attack("pgd", "steps=2"),
        "universal": format_attack("universal", "inner='fgsm', passes=1, fit_images=x[:200]"),
    }
    for name, call in calls.items():
        small_peak, large_peak = (
            measure_command("-c", SCRIPT.format(image_count=size, call=call))["peak_mb"]
            for size in (1000, 10_000)
        )
        yield {"workload": name, "peak_mb_for_1,000": small_peak, "peak_mb_for_10,000": large_peak}
