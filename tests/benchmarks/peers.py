"""Our attacks against foolbox's and torchattacks', all evaluated after 8-bit quantisation."""

from functools import partial

import torch

import nbsupport
from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import sample_random_targets
from nbsupport.attacks.pixels import compute_l2_norm
from tests.benchmarks.networks import compute_logits
from tests.benchmarks.timing import time_functions

EPS, STEP_SIZE, STEP_COUNT = 0.1, 0.01, 100
APGD_EPS = 8 / 255  # which some images withstand


def _run_peer_attack(run_attack, model, images, labels, eps, batch_size):
    """Return the examples of `run_attack`, projected and quantised, and their predicted classes."""
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    examples = torch.cat([run_attack(*batch).detach() for batch in batches])
    examples = LinfBall(images, eps or 1).project(examples)
    return examples, compute_logits(model, examples, batch_size).argmax(1)


def benchmark_peer_libraries(study, image_count):
    """Compare the time, success rate and L2 norm of each attack with both libraries' versions."""
    import foolbox  # `make bench` installs these two; nothing else needs them
    import torchattacks

    cnn = study.cnn
    model = cnn.network.copy_model()
    foolbox_model = foolbox.PyTorchModel(cnn.network.copy_model(), (0, 1))
    foolbox_settings = {"abs_stepsize": STEP_SIZE, "steps": STEP_COUNT}
    iterative_settings = {"eps": EPS, "step": STEP_SIZE, "steps": STEP_COUNT}
    comparisons = {
        "fgsm": ({"eps": EPS}, foolbox.attacks.FGSM(), torchattacks.FGSM(model, EPS)),
        "bim": (
            iterative_settings,
            foolbox.attacks.LinfBasicIterativeAttack(**foolbox_settings),
            torchattacks.BIM(model, EPS, STEP_SIZE, STEP_COUNT),
        ),
        "pgd": (
            iterative_settings,
            foolbox.attacks.LinfPGD(**foolbox_settings),
            torchattacks.PGD(model, EPS, STEP_SIZE, STEP_COUNT),
        ),
        "apgd": (
            {"eps": APGD_EPS, "steps": STEP_COUNT},
            None,
            torchattacks.APGD(model, eps=APGD_EPS, steps=STEP_COUNT),
        ),
        "deepfool": ({}, foolbox.attacks.L2DeepFoolAttack(), torchattacks.DeepFool(model)),
        "cw": (
            {},
            foolbox.attacks.L2CarliniWagnerAttack(5, 200, initial_const=0.1),
            torchattacks.CW(model, steps=1000),
        ),
        "jsma": ({}, None, torchattacks.JSMA(model, 1.0, 0.145)),
    }
    for name, (settings, foolbox_attack, torchattacks_attack) in comparisons.items():
        sample_count = {"fgsm": 6 * image_count, "jsma": image_count // 8}.get(name, image_count)
        source_indices = cnn.get_correct_indices("validation")[:sample_count]
        images, labels, eps = (
            cnn.images(source_indices),
            cnn.labels(source_indices),
            settings.get("eps"),
        )
        targets = {"targets": sample_random_targets(labels, 10, 0)} if name == "jsma" else {}
        if targets:
            torchattacks_attack.set_mode_targeted_by_label(quiet=True)

        peer_attacks = {"torchattacks": torchattacks_attack}
        if foolbox_attack:
            epsilon = {"epsilon": eps} if eps else {}
            peer_attacks["foolbox"] = partial(foolbox_attack.run, foolbox_model, **epsilon)
        peer_labels = targets.get("targets", labels)
        peer_calls = (
            partial(_run_peer_attack, run_attack, model, images, peer_labels, eps, image_count)
            for run_attack in peer_attacks.values()
        )
        call = partial(nbsupport.attack, name, cnn.model, images, labels, **settings, **targets)
        (result, seconds), *peer_results = time_functions(call, *peer_calls)
        for peer, ((examples, predicted), peer_seconds) in zip(
            peer_attacks, peer_results, strict=True
        ):
            both_succeeded = result.fooled & (predicted != labels)
            yield {
                "attack": name,
                "peer": peer,
                "images": len(images),
                "speed_up": peer_seconds / seconds,
                "success": 100 * float(result.fooled.float().mean()),
                "peer_success": 100 * float((predicted != labels).float().mean()),
                "l2_ratio": float(
                    compute_l2_norm(result.images - images)[both_succeeded].mean()
                    / compute_l2_norm(examples - images)[both_succeeded].mean()
                ),
            }
