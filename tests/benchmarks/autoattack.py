"""Robust accuracy and CPU time of `autoattack` and of the reference implementation."""

import copy
import math
import time
from unittest.mock import patch

import torch
import torch.nn.functional as F

import nbsupport
from nbsupport.attacks.balls import build_ball
from nbsupport.seeding import use_seed

TRAINING_EPS, TRAINING_EPOCHS, TRAINING_BATCH_SIZE = 24 / 255, 3, 64
# (network, norm, eps). The L∞ budgets are integer levels, so both attacks have the same ball.
CASES = [
    ("plain", math.inf, 8 / 255),
    ("robust", math.inf, TRAINING_EPS),
    ("plain", 2, 0.5),
    ("robust", 2, 1.5),
]


def _train_adversarially(model, images, labels):
    """Fine-tune a copy of `model` on FGSM examples with a random start (Wong et al. 2020)."""
    model = copy.deepcopy(model).train().requires_grad_()
    optimiser = torch.optim.Adam(model.parameters())
    step_count = TRAINING_EPOCHS * math.ceil(len(images) / TRAINING_BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=step_count)
    with use_seed(0):
        for _ in range(TRAINING_EPOCHS):
            for indices in torch.randperm(len(images)).split(TRAINING_BATCH_SIZE):
                ball = build_ball(images[indices], TRAINING_EPS, math.inf)
                start = ball.clip_points(ball.sample_points()).requires_grad_()
                loss = F.cross_entropy(model(start), labels[indices])
                (gradient,) = torch.autograd.grad(loss, start)
                examples = ball.project(start.detach() + 1.25 * TRAINING_EPS * gradient.sign())
                optimiser.zero_grad()
                F.cross_entropy(model(examples), labels[indices]).backward()
                optimiser.step()
                scheduler.step()
    return model.eval()


def _run_reference(model, images, labels, norm, eps):
    """Return the reference's examples, and the number of images that its FAB stage broke."""
    from pyautoattack import AutoAttack  # `make bench` installs it; nothing else needs it

    reference = AutoAttack(model, norm="L2" if norm == 2 else "Linf", eps=eps, seed=0)
    run_fab, fab_counts = reference.fab.perturb, []

    def count_fab_successes(batch, batch_labels):
        examples = run_fab(batch, batch_labels)
        fab_counts.append(int((model(examples).argmax(1) != batch_labels).sum()))
        return examples

    with patch.object(reference.fab, "perturb", count_fab_successes):
        examples, _ = reference.run_standard_evaluation(images, labels)
    return examples, sum(fab_counts)


def _compare_case(model, images, labels, norm, eps):
    """Count the images that stay correctly classified under each attack, and time both."""
    start_time = time.process_time()
    result = nbsupport.attack("autoattack", model, images, labels, norm=norm, eps=eps)
    seconds = time.process_time() - start_time
    examples, fab_count = _run_reference(model, images, labels, norm, eps)
    reference_seconds = time.process_time() - start_time - seconds
    quantised = build_ball(images, eps, norm).project(examples)
    is_correct, is_robust, is_robust_8_bit = (
        model(batch).argmax(1) == labels for batch in (images, examples, quantised)
    )
    return {
        "images": len(images),
        "correct": int(is_correct.sum()),
        "robust": int((~result.fooled).sum()),
        "reference_robust": int(is_robust.sum()),
        "reference_robust_8_bit": int(is_robust_8_bit.sum()),
        "broken_by_reference_only": int((~is_robust & ~result.fooled).sum()),
        "broken_by_fab": fab_count,
        "cpu_seconds": seconds,
        "time_ratio": seconds / reference_seconds,
    }


def benchmark_autoattack(study, image_count):
    """Compare both implementations on the study's network and on an adversarially trained copy."""
    cnn = study.cnn
    plain_model = copy.deepcopy(cnn.model).cpu().eval()
    robust_model = _train_adversarially(plain_model, cnn.images("training"), cnn.labels("training"))
    models = {"plain": plain_model, "robust": robust_model}
    images, labels = cnn.images("validation")[:image_count], cnn.labels("validation")[:image_count]
    for name, norm, eps in CASES:
        row = _compare_case(models[name].requires_grad_(False), images, labels, norm, eps)
        yield {"network": name, "norm": norm, "eps": eps} | row
