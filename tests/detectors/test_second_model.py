"""`fused` and `robust_surrogate` with a user's second classifier as their surrogate."""

import copy

import numpy as np
import pytest
import scipy.fft
import torch
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.attacks.controls import CONTROLS
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.spectrum import SpectrumModel, compute_flat_spectrum
from nbsupport.models.network import Network
from nbsupport.models.shipped import load_shipped_model
from nbsupport.seeding import use_seed


class Transformed(nn.Module):
    def __init__(self, model, before=torch.clone, after=torch.clone):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


@pytest.fixture(scope="module")
def second(study):
    """A weaker model of another kind: a perceptron with one hidden layer."""
    images, labels = study.cnn.images("training"), study.cnn.labels("training")
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return model


@pytest.fixture(scope="module")
def fit(study, model):
    images = study.cnn.images("training", 200), study.cnn.images("calibration")
    return lambda name, model=model, **settings: nbsupport.fit_detector(
        name, model, *images, **settings
    )


@pytest.fixture(scope="module")
def fused(fit, second):
    return fit("fused", surrogate=second)


def test_robust_surrogate_scores_the_second_models_margin(fit, model, second, correct):
    images, labels = correct
    detector = fit("robust_surrogate", surrogate=second, tie_tolerance=0)
    logits = second(images).detach()
    other_logits = logits.scatter(1, labels[:, None], -torch.inf)
    expected = other_logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    np.testing.assert_allclose(detector.score(images), expected, atol=1e-4)
    assert not detector.certify_radius(images).any()


def test_fused_detects_an_oblivious_attack_and_certifies_nothing(fit, study, correct):
    detector = fit("fused", surrogate=load_shipped_model("fashion_mnist"))
    assert detector.flag(study.cnn.images("rest")).mean() < 0.15
    result = nbsupport.attack("pgd", detector.network, *correct, eps=0.1)
    assert detector.flag(result.images[result.fooled]).mean() > 0.8
    assert not detector.certify_radius(correct[0]).any()
    assert "a second model, no certificate" in repr(detector)


@pytest.mark.parametrize("signal", ["surrogate", "recovery", "texture", "spectrum"])
def test_new_signal_has_its_true_gradient_and_ignores_the_batch(signal, fused, correct):
    def compute_signal(images):
        return fused.scorer.stack_signals(ImageBatch(fused.network, images), [f"fused/{signal}"])[0]

    with use_seed(0):
        images = (0.1 + 0.7 * correct[0] + 0.1 * torch.rand(correct[0].shape)).requires_grad_()
    values = compute_signal(images)
    (gradient,) = torch.autograd.grad(values.sum(), images)
    step = 1e-3 * nn.functional.normalize(gradient.flatten(1)).view_as(images)
    change = (compute_signal(images + step) - compute_signal(images - step)).detach()
    assert (change / (2 * step * gradient).sum((1, 2, 3))).median() == pytest.approx(1, abs=0.1)
    assert compute_signal(images[3:4]).item() == pytest.approx(values[3].item(), abs=1e-3)


def test_adaptive_attack_evades_where_the_oblivious_one_does_not(fused, model, correct):
    images, labels = (values[:4] for values in correct)
    settings = {"eps": 0.1, "steps": 20}
    assert fused.flag(nbsupport.attack("apgd", model, images, labels, **settings).images).all()
    assert nbsupport.attack("apgd", model, images, labels, detector=fused, **settings).evaded.any()


def test_saved_detector_needs_the_same_second_model(fused, fit, model, second, correct, tmp_path):
    fused.save(path := tmp_path / "fused.safetensors")
    loaded = nbsupport.load_detector(path, model, surrogate=second)
    np.testing.assert_array_equal(loaded.score(correct[0]), fused.score(correct[0]))
    retrained, renormalised = copy.deepcopy(second), copy.deepcopy(second)
    retrained[1].bias.data += 0.1
    renormalised.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    for surrogate, message in [
        (None, "fitted with a second model.*Pass it as surrogate"),
        (retrained, "another surrogate: the weights"),
        (renormalised, "another surrogate: the same weights give logits that differ"),
    ]:
        with pytest.raises(InputError, match=message):
            nbsupport.load_detector(path, model, surrogate=surrogate)
    fit("max_softmax").save(path)
    with pytest.raises(InputError, match="without a second model"):
        nbsupport.load_detector(path, model, surrogate=second)


@pytest.mark.parametrize("name", ["fused", "robust_surrogate"])
def test_unsuitable_second_model_is_rejected(name, fit, model, second):
    shirt_for_coat = [0, 1, 2, 3, 6, 5, 4, 7, 8, 9]
    for surrogate, message in [
        (Transformed(second, after=lambda logits: logits[:, shirt_for_coat]), "another order"),
        (Transformed(second, after=lambda logits: logits[:, :9]), "9 classes"),
        (Transformed(second, after=lambda logits: logits.softmax(1)), "surrogate: .*logits"),
        (nn.Conv2d(3, 10, 28), "surrogate: "),
        ("resnet18", "surrogate: "),
        (model, "the model's own logits"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(name, surrogate=surrogate)


def test_training_settings_are_rejected_beside_a_second_model(fit, second):
    with pytest.raises(InputError, match="Omit method, steps"):
        fit("robust_surrogate", surrogate=second, steps=10)


def test_models_without_a_gradient_lose_only_the_spectrum_signal(fit, fused, model, second):
    first, other = (Transformed(item, before=torch.Tensor.detach) for item in (model, second))
    signals = fit("fused", first, surrogate=other).rule.signals
    assert set(fused.rule.signals) - set(signals) == {"fused/spectrum"}


def test_flat_spectrum_of_one_block_is_its_dct_by_octave():
    image = torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    energies = scipy.fft.dctn(255 * image[0, 0].double().numpy(), norm="ortho") ** 2
    lowest, highest = (energies[0, 1:3] + energies[1:3, 0]).mean() / 2, energies[5:, 5:].mean()
    spectrum = compute_flat_spectrum(image)[0]
    np.testing.assert_allclose(spectrum[[0, -1]], np.log1p([lowest, highest]), rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 12), (1, 7, 7), (3, 9, 20)])
def test_spectrum_model_fits_any_image_shape(shape):
    with use_seed(0):
        images = torch.rand(8, *shape)
        network = Network(nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 3)), images)
        spectrum = SpectrumModel.fit([network], images)
    assert spectrum.compute_log_odds(compute_flat_spectrum(images)).isfinite().all()


def test_spectrum_model_tells_a_gradient_from_benign_corruptions():
    with use_seed(0):
        images = nn.functional.interpolate(torch.rand(120, 3, 2, 2), 32, mode="bilinear")
        layers = nn.Conv2d(3, 8, 5, padding=2), nn.AvgPool2d(3, 2), nn.ReLU(), nn.Flatten()
        network = Network(nn.Sequential(*layers, nn.Linear(8 * 15 * 15, 5)), images)
        spectrum, images = SpectrumModel.fit([network], images[:100]), images[100:]
        versions = {name: corrupt(images) for name, corrupt in CONTROLS.items()}
    versions["attack"] = nbsupport.attack("pgd", network, images, network.predict(images)).images
    for name, version in versions.items():
        rate = (spectrum.compute_log_odds(compute_flat_spectrum(version)) > 0).float().mean()
        assert rate == pytest.approx(float(name == "attack"), abs=0.15), name
