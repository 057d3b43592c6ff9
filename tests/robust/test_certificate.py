"""No image within a certified radius changes the prediction undetected."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import nbsupport
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.fitting import calibrate_on_images
from nbsupport.detectors.robust_surrogate import SIGNAL, RobustSurrogate, compute_min_margins
from nbsupport.detectors.variants import certify_variants
from nbsupport.robust import radius
from nbsupport.robust.intervals import build_input_interval
from nbsupport.robust.layers import compute_margins
from nbsupport.seeding import use_seed

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


class SurrogateWithMember(RobustSurrogate):
    """Adds a second signal, which an attacker can lower at will."""

    def compute_signals(self, batch, names):
        (disagreement,) = super().compute_signals(batch, [SIGNAL])
        return [disagreement if name == SIGNAL else batch.images[:, 0, 0, 0] for name in names]


@pytest.fixture(scope="module", params=DEVICES)
def four_pixel_case(request):
    """A detector and a model for 2×2 images, whose ε-balls can be enumerated; and 1,000 images."""
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
        nn.init.normal_(model[1].weight, std=2)
        images = torch.randint(256, (3000, 1, 2, 2)) / 255
    model[-1].bias.data -= model(images).mean(0).detach()
    detector = nbsupport.fit_detector(
        "robust_surrogate",
        model.to(request.param),
        images[1000:],
        images[:1000],
        width=4,
        steps=150,
    )
    return detector, copy.deepcopy(model).cpu(), images[:1000]


def count_evasions_in_balls(detector, model, images):
    """Enumerate the balls of 20 images with small radii, and count those with an evasion."""
    levels = np.rint(255 * detector.certify_radius(images)).astype(int)
    order = levels.clip(min=4).argsort(kind="stable")  # radii up to 4 first, in the images' order
    indices = [index for index in order if levels[index]][:20]
    assert len(indices) == 20
    evasion_count = 0
    for index in indices:
        steps = torch.arange(-levels[index], levels[index] + 1) / 255
        ball = (images[index] + torch.cartesian_prod(*[steps] * 4).view(-1, 1, 2, 2)).clamp(0, 1)
        changed = ball[model(ball).argmax(1) != model(images[index, None]).argmax()]
        evasion_count += len(changed) > 0 and not detector.flag(changed).all()
    return evasion_count


def add_member(detector, images, votes):
    scorer = SurrogateWithMember(**vars(detector.scorer))
    rule = Rule((SIGNAL, "pixel"), votes)
    return calibrate_on_images(detector.network, scorer, rule, images[:500], images[500:], 0.05)


@pytest.mark.parametrize("fp", [0.01, 0.05])
def test_every_changed_prediction_in_ball_is_flagged(four_pixel_case, fp):
    detector, model, images = four_pixel_case
    assert count_evasions_in_balls(detector.at(fp), model, images) == 0


def test_certificate_follows_recalibrated_threshold(four_pixel_case):
    detector, model, images = four_pixel_case
    lenient = detector.recalibrate_threshold(images[detector.score(images).argsort()[-100:]])
    assert lenient.threshold > detector.threshold
    assert count_evasions_in_balls(lenient, model, images) == 0


def test_certificate_holds_for_negative_threshold(four_pixel_case):
    detector, model, images = four_pixel_case
    detector = detector.at(0.1)
    assert detector.threshold < 0
    assert count_evasions_in_balls(detector, model, images) == 0


def test_certificate_carries_over_to_rule_with_more_members(four_pixel_case):
    detector, model, images = four_pixel_case
    assert count_evasions_in_balls(add_member(detector, images, 1), model, images) == 0
    assert not add_member(detector, images, 2).certify_radius(images).any()


def test_enumeration_detects_unsound_radius(four_pixel_case, monkeypatch):
    detector, model, images = four_pixel_case
    monkeypatch.setattr(radius, "PIXEL_SLACK", -2 / 255)
    assert count_evasions_in_balls(detector.at(0.01), model, images) > 0


def test_radius_follows_fp_and_is_zero_if_flagged(four_pixel_case):
    detector, images = four_pixel_case[0], four_pixel_case[2][:200]
    strict, lenient = detector.at(0.01), detector.at(0.3)
    strict_radii, lenient_radii = strict.certify_radius(images), lenient.certify_radius(images)
    flagged = lenient.flag(images)
    assert not lenient_radii[flagged].any()
    assert strict_radii[flagged].any()
    assert (lenient_radii > strict_radii)[~flagged].mean() > 0.9
    assert np.array_equal(lenient_radii, np.rint(255 * lenient_radii) / 255)


def test_radius_is_independent_of_batch_dtype_mode_and_saving(four_pixel_case, tmp_path):
    detector, model, images = four_pixel_case
    expected = detector.certify_radius(images[:20])
    detector.save(tmp_path / "detector")
    with torch.inference_mode(), torch.autocast("cpu"):
        loaded = nbsupport.load_detector(tmp_path / "detector", model)
        pixels = (255 * images[:20]).round().byte().numpy()
        radii = [loaded.certify_radius(image[None])[0] for image in pixels]
    assert np.array_equal(radii, expected)


def test_other_detector_certifies_nothing(four_pixel_case):
    _, model, images = four_pixel_case
    detector = nbsupport.fit_detector("max_softmax", model, images[:100], images[100:])
    assert np.array_equal(detector.certify_radius(images[:3]), np.zeros(3))


def test_margins_must_exceed_thresholds_of_both_classes():
    min_margins = compute_min_margins(torch.tensor([1.0, 2, 3]), torch.tensor([0, 1]))
    assert min_margins.tolist() == [[-np.inf, 2, 3], [2, -np.inf, 3]]


@pytest.fixture(scope="module")
def certified(study, model):
    """A detector for the small CNN; certified images, half off the 8-bit grid; their radii."""
    data = study.data.dataset
    images = data.images[data.training_set_size :][:1900] / 255
    detector = nbsupport.fit_detector(
        "robust_surrogate",
        model,
        images[:1600],
        images[1600:1860],
        method="certified",
        width=8,
        steps=100,
    )
    sources = torch.cat([images[1860:1880], 0.997 * images[1880:]])
    radii = torch.tensor(detector.certify_radius(sources)).float()
    assert (radii >= 8 / 255).sum() >= 10
    return detector, sources[radii > 0], radii[radii > 0].view(-1, 1, 1, 1)


def attack_both_models(detector, model, images, radii, surrogate_weight):
    """Run PGD toward the surrogate's second class, on a sum of both models' margins."""
    surrogate, network = detector.scorer.surrogate, detector.network
    classes, examples = model(images).argmax(1), images.clone()
    top_classes = surrogate.compute_logits(network, images).topk(2).indices
    for step in range(20):
        examples.requires_grad_()
        margins = compute_margins(model(examples), classes).clamp(min=-1)
        margins += surrogate_weight * compute_margins(
            surrogate.compute_logits(network, examples), classes
        )
        (gradient,) = torch.autograd.grad(margins.gather(1, top_classes[:, 1:]).sum(), examples)
        examples = examples.detach() - 0.8**step * radii / 2 * gradient.sign()
        examples = examples.clamp(*build_input_interval(images, radii))
    return examples, (model(examples).argmax(1) != classes).numpy()


def test_adaptive_attack_fails_at_radius_and_succeeds_beyond(certified, model):
    detector, images, radii = certified
    examples, is_changed = attack_both_models(detector, model, images, radii, 5)
    assert is_changed.any()
    assert detector.flag(examples)[is_changed].all()
    examples, is_changed = attack_both_models(detector, model, images, 2 * radii, 5)
    assert (is_changed & ~detector.flag(examples)).mean() > 0.5


@pytest.mark.parametrize("attack", ["apgd", "square"])
def test_library_attack_fails_at_radius(certified, model, attack):
    detector, images, radii = certified
    level = int(255 * radii[:15].median() + 0.5)
    sources = images[:15][radii[:15].flatten() >= (level - 0.5) / 255][:4]
    settings = {"apgd": {"steps": 20}, "square": {"queries": 100}}[attack]
    result = nbsupport.attack(
        attack,
        model,
        sources,
        model(sources).argmax(1),
        eps=level / 255,
        detector=detector,
        **settings,
    )
    assert not result.evaded.any()


def test_near_tie_is_flagged_although_copy_keeps_its_class(certified, model):
    detector, images, radii = certified
    examples, is_changed = attack_both_models(detector, model, images, radii, 0)
    unchanged, changed = images[is_changed], examples[is_changed]
    classes = model(unchanged).argmax(1)
    # The served model favours other classes by half the tolerance, as another device's might.
    bias = detector.scorer.tie_tolerance / 2 * nn.functional.one_hot(classes, 10)
    for served_bias in (0, bias):
        start, end = unchanged, changed
        for _ in range(24):
            middle = (start + end) / 2
            is_same = ((model(middle) - served_bias).argmax(1) == classes).view(-1, 1, 1, 1)
            start, end = torch.where(is_same, middle, start), torch.where(is_same, end, middle)
        assert detector.flag(end).all()
    assert len(end) >= 10
    assert torch.equal(detector.network.predict(end), classes)
    unsound = copy.copy(detector)
    unsound.scorer = replace(detector.scorer, tie_tolerance=0)
    assert not unsound.flag(end).all()


def test_variants_are_certified_where_their_own_radius_reaches_eps(four_pixel_case):
    detector, _, images = four_pixel_case
    variants, images = [detector.at(fp) for fp in (0.01, 0.05, 0.4)], images[:100]
    expected = np.array([255 * variant.certify_radius(images) > 7.5 for variant in variants])
    assert len(np.unique(expected, axis=0)) > 1
    assert (certify_variants(variants, detector.scorer, images, 8 / 255) == expected).all()
