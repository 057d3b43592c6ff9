from dataclasses import replace

import pytest
import torch
from torch import nn

from nbsupport.attacks.pixels import compute_linf_levels, quantise_images
from nbsupport.detectors.cascade import AttackTask, Cascade, compute_evasion_levels
from nbsupport.detectors.evasion import (
    attack_within_budget,
    run_gradient_attackers,
    search_minimal_examples,
    select_closest,
    select_transferred_examples,
)
from nbsupport.detectors.evasion_checks import check_attack, plant_examples
from nbsupport.detectors.fitting import fit_detector
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from nbsupport.study.keys import Lazy
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.white_box_rounds import Rounds
from tests.attacks.test_white_box import compute_minimal_levels

EPS_LEVELS = 6


class DetachedModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images.detach())


@pytest.fixture
def task(linear):
    _, images, labels = linear
    pool = torch.randint(90, 166, (200, 1, 8, 8), generator=torch.Generator().manual_seed(1)) / 255
    return AttackTask(images, labels, pool, EPS_LEVELS / 255, steps=20)


@pytest.fixture
def detector(linear, task):
    return fit_detector("max_softmax", linear[0], *task.guide_pool.chunk(2), fp=0.3)


def find_closest(network, detector, task):
    return select_closest(task.images, search_minimal_examples(network, detector, task).values())


def attack_all_images(network, detector, task, is_long=False):
    image_mask = torch.ones(len(task.images), dtype=torch.bool)
    return attack_within_budget(network, detector, task, image_mask, is_long)


@pytest.mark.parametrize("is_long", [False, True])
def test_budget_attack_returns_only_real_evasions_within_eps(detector, task, is_long):
    examples = attack_all_images(detector.network, detector, task, is_long)
    success_counts = torch.zeros(len(task.images))
    for images in examples.values():
        is_found = (images != task.images).flatten(1).any(1)
        assert torch.equal(images, quantise_images(images))
        assert compute_linf_levels(task.images, images).max() <= EPS_LEVELS
        assert (detector.network.predict(images) != task.labels)[is_found].all()
        assert not detector.flag(images)[is_found].any()
        success_counts += is_found
    assert success_counts.max() == 1  # no attacker runs on an image that an earlier one broke
    assert success_counts.sum() >= 6


def test_budget_attack_without_detector_matches_closed_form(linear, task):
    task = replace(task, eps=2 / 255)
    examples = attack_all_images(Network(linear[0], task.images), None, task)
    levels = compute_evasion_levels(task.images, select_closest(task.images, examples.values()))
    expected = compute_minimal_levels(*linear) < 2
    assert 0 < expected.sum() < len(expected)
    assert torch.equal(levels.isfinite(), expected)


@pytest.mark.parametrize("target_classes", [[2], [0, 3]])
def test_attackers_reach_only_target_classes(detector, task, target_classes):
    task, network = replace(task, target_classes=target_classes), detector.network
    closest = find_closest(network, detector, task)
    is_attackable = torch.tensor([[label] != target_classes for label in task.labels.tolist()])
    assert torch.equal(compute_evasion_levels(task.images, closest).isfinite(), is_attackable)
    for images in (closest, *attack_all_images(network, detector, task).values()):
        is_found = compute_evasion_levels(task.images, images).isfinite()
        assert set(network.predict(images)[is_found].tolist()) <= set(target_classes)


def test_attackers_evade_with_two_classes(task):
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False))
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    detector = fit_detector("max_softmax", model, *task.guide_pool.chunk(2))
    task = replace(task, labels=detector.network.predict(task.images), eps=0.2)
    examples = attack_all_images(detector.network, detector, task).values()
    for images in (find_closest(detector.network, detector, task), *examples):
        assert (detector.network.predict(images) != task.labels).all()


def test_model_without_gradient_is_attacked_by_square_only(linear, task):
    network = Network(DetachedModel(linear[0]), task.images)
    examples = search_minimal_examples(network, None, task)
    assert list(examples) == list(attack_all_images(network, None, task)) == ["square"]
    levels = compute_evasion_levels(task.images, examples["square"])
    assert (levels >= compute_minimal_levels(*linear)).all()
    assert levels.median() <= 4 * compute_minimal_levels(*linear).median()


def test_transfer_keeps_closest_unflagged_candidate(detector, task):
    images, network = task.images, detector.network
    oblivious, adaptive = find_closest(network, None, task), find_closest(network, detector, task)
    is_flagged = torch.from_numpy(detector.flag(oblivious))
    assert is_flagged.any()
    transferred = select_transferred_examples(detector, images, images, [adaptive, oblivious])
    assert torch.equal(transferred[is_flagged], adaptive[is_flagged])
    assert torch.equal(select_transferred_examples(detector, images, adaptive, [adaptive]), images)


@pytest.mark.parametrize("is_certified", [False, True])
def test_rounds_give_long_attack_to_best_detector_unless_certified(
    is_certified, detector, task, tmp_path
):
    detectors = {"lenient": detector.at(0.01), "strict": detector.at(0.5)}
    lazy_detectors = {name: Lazy(name, lambda item=item: item) for name, item in detectors.items()}
    network = Lazy("network", lambda: detector.network)
    task = replace(task, eps=3 / 255, steps=10)
    rounds = Rounds(Cache(tmp_path), network, {NO_DETECTOR: None} | lazy_detectors, task)
    rounds.run_rounds([], dict.fromkeys(detectors, torch.full((len(task.images),), is_certified)))
    assert "apgd" in rounds.examples["strict"]
    assert ("apgd_long" in rounds.examples["strict"]) != is_certified
    assert "apgd_long" not in rounds.examples["lenient"]
    undefended, lenient, strict = (
        compute_evasion_levels(task.images, select_closest(task.images, examples.values()))
        for examples in rounds.examples.values()
    )
    assert (undefended <= lenient).all()
    assert (lenient <= strict).all()


def test_planted_examples_evade_and_sources_do_not(detector, task):
    network = detector.network
    with use_seed(0):
        readout, planted, is_planted = plant_examples(
            network, detector, task, find_closest(network, None, task)
        )
    assert is_planted.sum() > len(is_planted) / 2
    assert compute_linf_levels(task.images, planted).max() <= EPS_LEVELS
    assert not detector.flag(planted[is_planted]).any()
    assert readout.is_adversarial(network(planted))[is_planted].all()
    assert not readout.is_adversarial(network(task.images))[is_planted].any()


def run_checks(detector, task, attack=None):
    undefended = find_closest(detector.network, None, task)
    return check_attack(detector.network, detector, task, undefended, attack).iloc[0]


def test_default_attack_passes_checks_and_random_control_does_not(detector, task):
    row = run_checks(detector, task)
    assert row.filter(like="passes_").tolist() == [True] * 4
    assert row.planted_random < row.planted_found / 2


def test_attack_with_tiny_steps_fails_planted_and_gradient_free_checks(detector, task):
    def run_weak_attack(cascade, image_mask):
        cascade.run_orthogonal("weak", image_mask, eps=cascade.task.eps, learning_rate=0.005)

    row = run_checks(detector, task, run_weak_attack)
    assert not row.passes_planted
    assert not row.passes_gradient_free


def test_attack_that_stops_at_decision_boundary_fails_checks(detector, task):
    def ignore_detector(cascade, image_mask):
        oblivious = Cascade(cascade.network, None, cascade.task, cascade.criterion)
        oblivious.run_orthogonal("oblivious", image_mask)
        cascade.try_candidates("oblivious", image_mask, oblivious.best_images)

    assert not run_checks(detector, task, ignore_detector).passes_gradient_free


def test_attack_that_weakens_with_budget_fails_monotonicity_checks(detector, task):
    def attack_small_budgets(cascade, image_mask):
        if cascade.task.eps < task.eps or cascade.task.steps < task.steps:
            run_gradient_attackers(cascade, image_mask, 3)

    row = run_checks(detector, task, attack_small_budgets)
    assert not row.passes_eps
    assert not row.passes_steps


def test_binarisation_attack_runs_only_against_binarising_detector(linear, task, detector):
    squeezing = fit_detector("feature_squeezing", linear[0], *task.guide_pool.chunk(2), fp=0.3)
    examples = attack_all_images(squeezing.network, squeezing, task)["binarisation"]
    is_found = compute_evasion_levels(task.images, examples) <= EPS_LEVELS
    assert is_found.any()
    assert not squeezing.flag(examples[is_found]).any()
    assert "binarisation" not in attack_all_images(detector.network, detector, task)
