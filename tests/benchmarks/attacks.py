"""Our attacks against ART's, on the same unoptimised model, evaluated after 8-bit quantisation.

Each time includes the forward pass that evaluates the result. Ours also includes building the
`Network` copy, while ART's excludes building its estimator.
"""

from dataclasses import replace
from functools import cache, partial

import nbsupport
from nbsupport.attacks import AttackResult, art
from nbsupport.attacks.art_settings import get_equivalent_attack
from nbsupport.attacks.criterion import Criterion, sample_random_targets
from nbsupport.attacks.pixels import compute_l2_norm
from nbsupport.models.network import Network
from tests.benchmarks import networks
from tests.benchmarks.timing import time_functions

BATCH_SIZES = (16, 32, 64, 128, 256)
FIT_IMAGE_COUNT, PASS_COUNT = 50, 5  # universal attacks: ART needs hours at the study's sizes
SHORT_RUN_SETTINGS = {  # ART's best batch size is selected on a shortened run
    "ProjectedGradientDescent": {"max_iter": 5},
    "AutoProjectedGradientDescent": {"max_iter": 5},
    "SaliencyMapMethod": {"gamma": 0.005},
    "DeepFool": {"max_iter": 2},
    "CarliniL2Method": {"max_iter": 2, "binary_search_steps": 1},
}


def _select_correct_images(cnn, network, image_count):
    """Return the first `image_count` correctly classified validation images, and their labels."""
    images, labels = cnn.images("validation"), cnn.labels("validation")
    is_correct = network.predict(images) == labels
    return images[is_correct][:image_count], labels[is_correct][:image_count]


def _get_art_attack(variant):
    if variant.method != "apgd":
        return get_equivalent_attack(variant.method, variant.settings)
    eps, steps = variant.settings["eps"], variant.settings["steps"]
    settings = {"eps": eps, "eps_step": 2 * eps, "max_iter": steps, "nb_random_init": 1}
    return "AutoProjectedGradientDescent", settings | {"loss_type": "cross_entropy"}


@cache
def _compare_with_art(study, name, image_count, model, optimise_art_model=False):
    """Run the attack variant `name` with both libraries, and return one row of results."""
    cnn, variant = study.cnn, study.attacks.variants[name]
    image_count *= 6 if variant.method in ("fgsm", "universal") else 1  # cheap for each image
    network = Network(model, cnn.images("test", 2))
    images, labels = _select_correct_images(cnn, network, image_count)
    attack_inputs = {}
    if variant.targeted:
        attack_inputs["targets"] = sample_random_targets(labels, network.class_count, 0)
    if variant.method == "universal":
        variant = replace(variant, settings=variant.settings | {"passes": PASS_COUNT})
        attack_inputs["fit_images"] = cnn.images("training", FIT_IMAGE_COUNT)
    art_name, art_settings = _get_art_attack(variant)
    art_model = network.module if optimise_art_model else model
    estimator = art.build_classifier(art_model, network.shape, network.class_count)

    def run_art(batch_size, overrides):
        settings = art_settings | overrides
        examples = art.generate_examples(
            art_name, settings, estimator, images, labels, batch_size=batch_size, **attack_inputs
        )
        estimator.predict(examples.numpy(), batch_size)
        return examples

    batch_size = 128  # ART's universal attack processes one image at a time regardless
    if variant.method != "universal":
        candidates = [size for size in BATCH_SIZES if size < 2 * len(images)] or [len(images)]
        trials = (
            partial(run_art, size, SHORT_RUN_SETTINGS.get(art_name, {})) for size in candidates
        )
        durations = [seconds for _, seconds in time_functions(*trials, budget_seconds=1)]
        batch_size = candidates[durations.index(min(durations))]
    run_nbsupport = partial(
        nbsupport.attack, variant.method, model, images, labels, **variant.settings, **attack_inputs
    )
    (result, seconds), (art_images, art_seconds) = time_functions(
        run_nbsupport, partial(run_art, batch_size, {})
    )
    art_result = AttackResult.from_images(network, images, art_images, labels, None)
    both_succeeded = result.fooled & art_result.fooled
    l2_norm, art_l2_norm = (
        float(compute_l2_norm(examples - images)[both_succeeded].mean())
        for examples in (result.images, art_result.images)
    )
    margin, art_margin = (
        float(Criterion(labels).compute_margin(network(examples)).median())
        for examples in (result.images, art_result.images)
    )
    return {
        "attack": name,
        "images": len(images),
        "speed_up": art_seconds / seconds,
        "seconds": seconds,
        "art_seconds": art_seconds,
        "art_batch": batch_size,
        "success": 100 * float(result.fooled.float().mean()),
        "art_success": 100 * float(art_result.fooled.float().mean()),
        "l2_ratio": l2_norm / art_l2_norm,
        "margin_ratio": margin / art_margin if variant.method in ("bim", "pgd") else None,
    }


def benchmark_attack_families(study, image_count):
    """Time one attack of each family, and the L∞ attacks also with ART on the optimised model."""
    for name in ("FGSM-0.1", "BIM-0.1", "PGD-0.1", "APGD-Linf", "JSMA", "DeepFool", "CW"):
        compare = partial(_compare_with_art, study, name, image_count, study.cnn.model)
        same_copy = {"speed_up_same_copy": compare(True)["speed_up"]} if "-" in name else {}
        yield compare() | same_copy


def benchmark_other_networks(study, image_count):
    """Time six attacks on a vision transformer and a small ResNet."""
    for network_name, model in networks.train_small_models(study).items():
        for name in ("FGSM-0.1", "PGD-0.1", "APGD-Linf", "JSMA", "DeepFool", "CW"):
            sample_count = image_count if name == "FGSM-0.1" else image_count // 2
            yield {"network": network_name} | _compare_with_art(study, name, sample_count, model)


def benchmark_paper_suite(study, image_count):
    """Yield a row for each universal attack, then the total over the suite's 23 attacks."""
    names = study.attacks.list_attacks(["paper"])
    rows = [_compare_with_art(study, name, image_count, study.cnn.model) for name in names]
    yield from (row for row in rows if row["attack"].startswith("Univ"))
    total = {key: sum(row[key] for row in rows) for key in ("seconds", "art_seconds")}
    means = {key: sum(row[key] for row in rows) / len(rows) for key in ("success", "art_success")}
    yield {"attack": "all 23", "speed_up": total["art_seconds"] / total["seconds"]} | total | means


def benchmark_cw_convergence(study, image_count):
    """Compare the profile's CW step count with ten times as many steps, on 50 images."""
    network = study.cnn.network
    images, labels = _select_correct_images(study.cnn, network, 50)
    for confidence in (0, 15):
        for steps in (study.settings.attacks.cw_steps, 10 * study.settings.attacks.cw_steps):
            result = nbsupport.attack(
                "cw", study.cnn.model, images, labels, confidence=confidence, steps=steps
            )
            is_adversarial = Criterion(labels).is_adversarial(network(result.images), confidence)
            l2_norm = float(compute_l2_norm(result.images - images)[is_adversarial].mean())
            yield {
                "confidence": confidence,
                "steps": steps,
                "successful": int(is_adversarial.sum()),
                "l2": f"{l2_norm:.4f}",
            }
