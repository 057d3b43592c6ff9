from types import SimpleNamespace

import pytest
import torch

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.binarisation import run_binarisation_attack
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.exact_descent import run_exact_descent
from nbsupport.attacks.feature_adversary import build_feature_loss, find_guide_images
from nbsupport.attacks.pixels import compute_linf_levels, quantise_images
from nbsupport.attacks.projected import fgsm
from nbsupport.attacks.search import Search
from nbsupport.attacks.white_box import run_orthogonal_pgd
from nbsupport.bpda import substitute_gradient
from nbsupport.models.network import Network
from nbsupport.surrogates.features import compute_hog


def compute_minimal_levels(model, images, labels, margin=0.0):
    """Return a linear model's minimal L∞ norm, in levels: (logit gap + `margin`) / L1 norm."""
    logits, weights = model(images).detach(), model[1].weight.detach()
    logit_gaps = logits.gather(1, labels[:, None]) - logits + margin
    normal_l1_norms = (weights[labels, None] - weights).abs().sum(2)
    return (255 * logit_gaps / normal_l1_norms).nan_to_num(1e9).amin(1)


def test_orthogonal_pgd_without_detector_matches_closed_form(linear):
    model, images, labels = linear
    adversarial = run_orthogonal_pgd(Network(model, images), images, Criterion(labels), steps=200)
    levels = compute_linf_levels(images, adversarial)
    expected = compute_minimal_levels(model, images, labels).ceil()
    assert (levels >= expected).all()
    assert (levels - expected).median() == 0


def test_orthogonal_pgd_against_margin_detector_converges_to_closed_form(linear):
    model, images, labels = linear
    network = Network(model, images)

    def compute_margin_loss(candidates, source_indices):
        top_logits = network(candidates).topk(2).values
        loss = (3 - top_logits[:, 0] + top_logits[:, 1]).relu()
        return loss, top_logits[:, 0] - top_logits[:, 1] < 3

    early, converged = (
        run_orthogonal_pgd(
            network, images, Criterion(labels), steps=steps, detector_loss=compute_margin_loss
        )
        for steps in (20, 200)
    )
    assert torch.equal(converged, quantise_images(converged))
    assert (network.predict(converged) != labels).all()
    assert not compute_margin_loss(converged, None)[1].any()
    converged_levels = compute_linf_levels(images, converged)
    ratio = converged_levels / compute_minimal_levels(model, images, labels, 3)
    assert ratio.min() >= 1
    assert ratio.median() < 1.3
    early_levels = compute_linf_levels(images, early)
    assert converged_levels.sum() <= early_levels.masked_fill(early_levels == 0, 256).sum()


def test_orthogonal_pgd_returns_source_images_when_all_candidates_are_flagged(linear):
    model, images, labels = linear

    def flag_all(candidates, source_indices):
        return torch.ones(len(candidates)), torch.ones(len(candidates), dtype=torch.bool)

    adversarial = run_orthogonal_pgd(
        Network(model, images), images, Criterion(labels), steps=10, detector_loss=flag_all
    )
    assert torch.equal(adversarial, images)


def test_feature_loss_evades_detector_without_gradient(study, correct):
    network, (images, labels) = study.cnn.network, correct
    pool = study.cnn.images("training", 500)
    criterion = Criterion(labels.to(network.device))
    guide_images = find_guide_images(network, images, criterion, pool)[0]

    def flag_high_variation(candidates):
        return (candidates.diff(dim=3).abs().mean((1, 2, 3)) > 0.2).numpy()

    feature_loss = build_feature_loss(
        network, guide_images, SimpleNamespace(flag=flag_high_variation)
    )
    adversarial = run_orthogonal_pgd(
        network,
        images,
        criterion,
        detector_loss=feature_loss,
        start=guide_images,
        steps=40,
        learning_rate=0.1,
    )
    assert (network.predict(adversarial) != labels).all()
    assert not flag_high_variation(adversarial).any()
    assert (
        compute_linf_levels(images, adversarial).median()
        < compute_linf_levels(images, guide_images).median() / 2
    )


def test_exact_descent_evades_detector_with_misleading_surrogate_gradient(linear):
    model, images, labels = linear
    network, ball = Network(model, images), LinfBall(images, 16 / 255)

    def compute_evasion_loss(candidates):
        top_logits = network(candidates).topk(2).values
        excess = top_logits[:, 0] - top_logits[:, 1] - 0.5
        return substitute_gradient(excess, candidates, lambda: -excess), excess > 0

    detector = SimpleNamespace(compute_evasion_loss=compute_evasion_loss)
    search = Search(network, images, Criterion(labels, detector=detector))
    search.evaluate_candidates(fgsm(network, images, Criterion(labels), eps=ball.eps))
    assert (was_flagged := search.is_flagged).sum() >= 4
    run_exact_descent(search, ball, torch.arange(len(images)), steps=40)
    assert search.is_success[was_flagged].all()
    assert compute_linf_levels(images, search.best_images).max() <= 16


def test_binarisation_attack_finds_best_pattern_of_linear_model(linear):
    model, images, labels = linear
    binary_model = torch.nn.Sequential(model, torch.nn.Linear(4, 2, bias=False))
    binary_model[1].weight.data = torch.eye(4)[:2]
    network, ball = Network(binary_model, images), LinfBall(images, 16 / 255)
    search = Search(network, images, Criterion(torch.zeros_like(labels)))
    run_binarisation_attack(search, ball, torch.arange(len(images)), None, [], steps=10)
    gradient = (model[1].weight[1] - model[1].weight[0]).view(images.shape[1:])
    expected = ball.high.where(gradient > 0, ball.low).round()
    assert not torch.equal(expected, images.round())
    assert torch.equal(search.best_images.round(), expected)
    assert compute_linf_levels(images, search.best_images).max() <= 16


def test_hog_keeps_values_and_has_finite_gradient_on_constant_regions(correct):
    images = correct[0].clone().requires_grad_()
    features = compute_hog(images)
    features[:, ::8].sum().backward()
    assert features.detach() == pytest.approx(compute_hog(correct[0]))
    assert images.grad.isfinite().all()
    assert images.grad.any()
