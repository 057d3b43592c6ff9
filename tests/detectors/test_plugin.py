"""A user's function as a detector in `fit_detector`, and the mistakes that it must reject."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nbsupport import InputError, attack, fit_detector


@pytest.fixture(scope="module")
def fit(study):
    pixels = (255 * study.cnn.images("training", 200)).round().byte()
    splits = pixels, study.cnn.images("calibration", 60)
    return lambda function, **settings: fit_detector(
        function, study.cnn.network, *splits, **settings
    )


def compute_negative_confidence(model, images):
    return -model(images).double().softmax(1).amax(1)


def compute_odin(model, images, prepare, use_backward=False):
    images = prepare(images)
    logits = model(images) / 10
    loss = F.cross_entropy(logits, logits.argmax(1))
    if use_backward:
        loss.backward()
    gradient = images.grad if use_backward else torch.autograd.grad(loss, images)[0]
    return compute_negative_confidence(model, images - 0.002 * gradient.sign())


def wrap_score(score, **options):
    def mine(model, images):
        return partial(score, model, **options)

    return mine


def test_plugin_equals_built_in_detector_and_can_be_attacked(fit, model, correct, tmp_path):
    detector, images = fit(wrap_score(compute_negative_confidence)), correct[0]
    assert detector.p_value(images).tolist() == fit("max_softmax").p_value(images).tolist()
    oblivious = attack("deepfool", model, *correct)
    assert set(detector.reason(oblivious.images)) - {""} == {"own/mine"}
    assert attack("apgd", model, *correct, eps=0.2, steps=10, detector=detector).evaded.all()
    with pytest.raises(InputError, match="own/mine is code"):
        detector.save(tmp_path / "mine.safetensors")


@pytest.mark.parametrize(
    ("prepare", "use_backward", "has_gradient"),
    [
        (lambda x: x, False, True),
        (lambda x: x.clone().requires_grad_(), False, True),
        (lambda x: x.requires_grad_(), True, True),
        (lambda x: x.detach().requires_grad_(), True, False),
    ],
)
def test_score_may_take_gradients(prepare, use_backward, has_gradient, fit, model, correct):
    detector = fit(wrap_score(compute_odin, prepare=prepare, use_backward=use_backward))
    images = correct[0].clone().requires_grad_()
    expected = compute_odin(model, images, lambda x: x)
    with torch.inference_mode():
        assert detector.score(correct[0].clone()) == pytest.approx(expected.detach(), abs=1e-6)
    assert ("no gradient" not in repr(detector)) == has_gradient
    if has_gradient:
        gradients = [
            torch.autograd.grad(scores.sum(), images)[0]
            for scores in (detector.scorer.score_images(images), expected)
        ]
        assert torch.allclose(*gradients, atol=1e-6)
        assert images.grad is None


def test_function_gets_settings_matching_labels_and_adversarial_images(fit, study):
    images, labels = study.cnn.images("training", 200), study.cnn.labels("training")[:200]
    received = {}

    def mine(model, images, labels, adversarial_images, k):
        received.update(images=images, labels=labels, examples=adversarial_images, k=k)
        return partial(compute_negative_confidence, model)

    examples = (255 * images[:5].flip(2)).round().byte()
    fit(mine, labels=labels.tolist(), adversarial_images=examples, k=3)
    indices = torch.cdist(received["images"].flatten(1), images.flatten(1)).argmin(1)
    assert torch.equal(received["labels"], labels[indices])
    assert torch.equal(received["examples"], images[:5].flip(2))
    assert received["k"] == 3
    with pytest.raises(InputError, match=r"detector mine .* 'labels'"):
        fit(mine, k=3)
    with pytest.raises(InputError, match=r"detector mine .* 'kk'"):
        fit(mine, labels=labels, k=3, kk=4)


def test_score_may_change_its_input(fit, correct):
    images = correct[0].clone()
    detector = fit(wrap_score(lambda model, x: x.sub_(1).mean((1, 2, 3))), check_direction=False)
    assert detector.score(images) == pytest.approx(correct[0].mean((1, 2, 3)) - 1, abs=1e-6)
    assert torch.equal(images, correct[0])


def change_weights(scores, model):
    next(model.parameters()).data.mul_(1 + 1e-6)
    return scores


MISTAKES = {
    "standardised": (lambda scores, _: (scores - scores.mean()) / scores.std(), "batch"),
    "scaled": (lambda scores, _: scores / scores.abs().max(), "batch"),
    "sorted": (lambda scores, _: scores.sort().values, "order"),
    "random": (lambda scores, _: scores + 0.1 * torch.rand(len(scores)), "random"),
    "constant": (lambda scores, _: np.full(len(scores), 0.3), "constant score 0.3"),
    "nan": (lambda scores, _: scores.log(), "NaN"),
    "column": (lambda scores, _: scores[:, None], "one score per image"),
    "mean": (lambda scores, _: scores.mean(), "one score per image"),
    "decision": (lambda scores, _: scores > -0.5, "real-valued"),
    "none": (lambda scores, _: None, "failed"),
    "exception": (lambda scores, _: scores.missing, "test_plugin.py, line"),
    "reversed": (lambda scores, _: -scores, "reversed"),
    "adapting": (change_weights, "changes the model's weights"),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_raises_input_error_that_names_the_plugin(mistake, fit):
    spoil, message = MISTAKES[mistake]
    with pytest.raises(InputError, match=f"detector mine.*{message}"):
        fit(wrap_score(lambda model, x: spoil(compute_negative_confidence(model, x), model)))
