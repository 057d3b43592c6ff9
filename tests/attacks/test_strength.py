"""The strength of each attack, compared with a closed-form optimum or with ART."""

import pytest
import torch
import torch.nn.functional as F

import nbsupport
from nbsupport.attacks import art
from nbsupport.attacks.art_settings import get_equivalent_attack
from nbsupport.attacks.controls import CONTROLS
from nbsupport.attacks.criterion import Criterion, sample_random_targets
from nbsupport.attacks.pixels import compute_l2_norm, compute_perturbation_norms, quantise_images
from nbsupport.attacks.suites import build_hard_suite, build_paper_suite
from nbsupport.attacks.swarm import run_particle_swarm
from nbsupport.evaluation.paper import load_paper_results
from nbsupport.seeding import use_seed


def run_art_attack(method, settings, model, images, labels, **options):
    estimator = art.build_classifier(model, tuple(images.shape[1:]), 10)
    return art.generate_examples(
        *get_equivalent_attack(method, settings), estimator, images, labels, **options
    )


@pytest.mark.parametrize(("name", "confidence"), [("deepfool", 0), ("cw", 0), ("cw", 2)])
def test_minimum_norm_attacks_find_nearest_hyperplane(name, confidence, linear):
    model, images, labels = linear
    weights, logits = model[1].weight.detach(), model(images).detach()
    logit_gaps = logits.gather(1, labels[:, None]) - logits + confidence
    distances = logit_gaps / (weights[labels, None] - weights).norm(dim=2)
    min_norms = distances.nan_to_num(torch.inf).amin(1)
    result = nbsupport.attack(name, *linear, **({"confidence": confidence} if name == "cw" else {}))
    assert (Criterion(labels).compute_margin(model(result.images)) > confidence).all()
    norms = compute_l2_norm(result.images - images)
    assert (norms >= min_norms).all()
    assert (norms <= 1.04 * min_norms + 0.006).all()  # quantisation increases the norm slightly


def test_fgsm_and_descent_follow_cross_entropy_gradient(linear):
    model, images, labels = linear
    inputs, targets = images.clone().requires_grad_(), (labels + 1) % 4
    (label_gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), labels), inputs)
    (target_gradient,) = torch.autograd.grad(
        F.cross_entropy(model(inputs), targets, reduction="sum"), inputs
    )
    assert torch.equal(
        nbsupport.attack("fgsm", *linear).images,
        quantise_images(images + label_gradient.sign() * 8 / 255),
    )
    one_step_images = nbsupport.attack("descent", *linear, targets=targets, steps=1).images
    assert torch.equal(one_step_images, quantise_images(images - 0.01 * target_gradient))


def test_fgsm_matches_art(model, correct):
    measured = nbsupport.attack("fgsm", model, *correct, eps=0.1).images
    assert (
        measured == run_art_attack("fgsm", {"eps": 0.1}, model, *correct)
    ).float().mean() > 0.995


@pytest.mark.parametrize("name", ["bim", "pgd"])
def test_iterative_attacks_match_art_margin(name, study, model):
    # With fewer images, the random start changes the median by about 10%.
    indices = study.cnn.get_correct_indices("rest")[:128]
    correct = study.cnn.images(indices), study.cnn.labels(indices)
    settings, compute_margin = (
        {"eps": 0.1, "step": 0.01, "steps": 40},
        Criterion(correct[1]).compute_margin,
    )
    measured = compute_margin(model(nbsupport.attack(name, model, *correct, **settings).images))
    baseline = compute_margin(model(run_art_attack(name, settings, model, *correct)))
    assert measured.median() >= 0.9 * baseline.median() > 0


@pytest.mark.parametrize(
    ("name", "settings", "image_count"),
    [
        ("deepfool", {"overshoot": 0.02}, 48),  # the mean norm of 8 images is too noisy
        ("cw", {"confidence": 0.0}, 8),
        ("jsma", {"gamma": 0.145, "theta": 1.0}, 8),
    ],
)
def test_minimum_norm_attacks_match_art_success_and_norm(name, settings, image_count, study, model):
    indices = study.cnn.get_correct_indices("rest")[:image_count]
    images, labels = study.cnn.images(indices), study.cnn.labels(indices)
    targets = sample_random_targets(labels, 10, 0) if name == "jsma" else None
    measured = nbsupport.attack(name, model, images, labels, targets=targets, **settings)
    baseline = run_art_attack(name, settings, model, images, labels, targets=targets)
    baseline_success = model(baseline).argmax(1) != labels
    assert measured.fooled.sum() >= baseline_success.sum() > 0
    both_succeed = baseline_success & measured.fooled
    assert (
        compute_l2_norm(measured.images - images)[both_succeed].mean()
        <= 1.1 * compute_l2_norm(baseline - images)[both_succeed].mean()
    )


def test_deepfool_returns_from_step_far_beyond_boundary():
    class ConvexModel(torch.nn.Module):
        def forward(self, images):
            margin = (20 * (images.mean((1, 2, 3)) - 0.3)).exp() - 1
            return torch.stack([0 * margin, margin], 1)

    images = torch.full((1, 1, 8, 8), 51 / 255)  # the first step ends at 0.36, the boundary is 0.3
    result = nbsupport.attack("deepfool", ConvexModel(), images, [0])
    assert 0.3 < result.images.mean() < 0.315


@pytest.mark.parametrize("theta", [1, -1, 0.1])
@pytest.mark.parametrize("gamma", [0, 0.05, 0.5])
def test_jsma_respects_gamma_and_terminates_for_unreachable_target(gamma, theta, linear):
    model, images, _ = linear
    model[1].bias = torch.nn.Parameter(torch.tensor([1000.0, 0, 0, 0]))
    images[0], images[1] = 1, 0
    result = nbsupport.attack("jsma", model, images, [0] * 12, gamma=gamma, theta=theta)
    l0_norms = compute_perturbation_norms(images, result.images)["l0"]
    assert not result.hit.any()
    assert min(int(gamma * 64), 20) <= l0_norms.max() <= gamma * 64
    assert ((result.images - images) * theta >= 0).all()


@pytest.mark.parametrize("theta", [0.1, -0.1])
def test_jsma_both_ways_modifies_two_most_salient_values(theta, linear):
    model, images, labels = linear
    criterion, inputs = Criterion((labels + 1) % 4, targeted=True), images.clone().requires_grad_()
    gradient = torch.autograd.grad(criterion.compute_log_odds(model(inputs)).sum(), inputs)[
        0
    ].flatten(1)
    settings = {"gamma": 2 / 64, "theta": theta, "both_ways": True}
    result = nbsupport.attack("jsma", *linear, targets=criterion.classes, **settings)
    top_indices = gradient.abs().topk(2).indices
    expected = torch.zeros_like(gradient).scatter(
        1, top_indices, gradient.gather(1, top_indices).sign()
    )
    assert torch.equal((result.images - images).flatten(1).sign(), expected)


@pytest.mark.parametrize("inner", ["fgsm", "bim", "pgd", "deepfool", "jsma"])
def test_universal_perturbation_is_shared_signed_and_transfers_to_unseen_images(
    inner, study, model
):
    indices = study.cnn.get_correct_indices("rest")[:128]
    images, labels = study.cnn.images(indices), study.cnn.labels(indices)
    fit_images = study.cnn.images("training", 250)
    result = nbsupport.attack(
        "universal", model, images, labels, inner=inner, passes=2, fit_images=fit_images
    )
    is_unclipped = (result.images > 0) & (result.images < 1)
    perturbation_levels = (255 * (result.images - images)).round()
    max_levels, min_levels = (
        perturbation_levels.where(is_unclipped, -999).amax(0),
        perturbation_levels.where(is_unclipped, 999).amin(0),
    )
    assert (max_levels - min_levels)[is_unclipped.any(0)].max() <= 1
    assert perturbation_levels.min() < 0 < perturbation_levels.max()
    assert result.fooled.float().mean() >= 0.3


def test_universal_forward_pass_count_is_linear_in_image_count(linear):
    model, batch_sizes, pass_counts = linear[0], [], []
    model.register_forward_hook(lambda layer, inputs, logits: batch_sizes.append(len(logits)))
    for image_count in (1000, 3000):
        with use_seed(0):
            images = torch.randint(90, 166, (image_count, 1, 8, 8)) / 255
        labels = model(images).argmax(1)
        batch_sizes.clear()
        result = nbsupport.attack("universal", model, images, labels, inner="fgsm", passes=1)
        assert result.fooled.float().mean() > 0.6
        pass_counts.append(sum(batch_sizes))
    assert 2 < pass_counts[1] / pass_counts[0] < 4.5  # evaluating on every image gives 9


def test_suites_have_expected_variant_names():
    assert [variant.name for variant in build_paper_suite(1, 1, 1)] == list(
        load_paper_results("attacks", "cifar10").index
    )
    names = [variant.name for variant in build_hard_suite([2 / 255, 0.2], 1)]
    assert names[:3] == ["SmallPGD-2/255", "SmallPGD-0.2", "TargetedPGD-0.2"]


@pytest.mark.parametrize("name", CONTROLS)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_benign_corruptions_are_small_and_quantised(name, channel_count, correct):
    images = correct[0].expand(-1, channel_count, -1, -1)
    corrupted = CONTROLS[name](images)
    assert corrupted.shape == images.shape
    assert torch.equal(corrupted, quantise_images(corrupted))
    assert 0 < (corrupted - images).abs().mean() < 0.07


def test_swarm_causes_misclassification_and_counts_queries(study, correct):
    images, labels = correct
    query_counts = torch.zeros(len(images), dtype=torch.long)

    def query_oracle(candidates, indices):
        query_counts.add_(indices.bincount(minlength=len(images)))
        probabilities = study.cnn.network.predict_proba(candidates)
        label_probability = probabilities.gather(1, labels[indices, None])[:, 0]
        return -label_probability, probabilities.argmax(1) != labels[indices]

    with use_seed(0):
        result = run_particle_swarm(query_oracle, images, eps=0.3, block=2, queries=3000)
    assert result.finished.all()
    assert (study.cnn.network.predict(result.images) != labels).all()
    assert torch.equal(result.queries, query_counts)
    assert (result.images - images).abs().max() <= 0.3
    assert torch.equal(result.images, quantise_images(result.images))


def test_swarm_finds_linear_optimum_within_query_budget(linear):
    model, images, _ = linear
    weights = model[1].weight[0].detach().double()

    def query_oracle(candidates, indices):
        return candidates.flatten(1).double() @ weights, torch.zeros(len(indices), dtype=torch.bool)

    with use_seed(0):
        result = run_particle_swarm(query_oracle, images, eps=10 / 255, block=4, queries=2000)
    logit_increase = (result.images - images).flatten(1).double() @ weights
    assert (logit_increase >= 0.95 * weights.abs().sum() * 10 / 255).all()
    assert (result.queries == 2000).all()
