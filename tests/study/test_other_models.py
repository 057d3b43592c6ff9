"""A profile's `surrogate` and `standard.transfer_model`, and `attacks.max_images`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import nbsupport
from nbsupport import InputError
from nbsupport.study.commands.scan import Scanner
from tests.study.projects import SETTINGS, create_study, train_weights

SECOND_MODEL = SETTINGS["model"] | {"weights": "second.pt"}


@pytest.fixture(autouse=True)
def second_weights(project):
    torch.save(train_weights(1), "second.pt")


def test_run_with_a_surrogate_can_be_reopened_and_scanned_without_its_weights_file():
    overrides = {"surrogate": SECOND_MODEL, "only_detectors": ["fused", "robust_surrogate"]}
    study = create_study(overrides)
    study.validate_inputs(["09"])
    study.save_results(tuning := study.scores.tune_detectors())
    images = study.cnn.images("test")
    expected = study.scores.get_detector("fused", tuning).p_value(images)
    Path("second.pt").unlink()

    reopened = nbsupport.Study.open(study.directory)
    np.testing.assert_allclose(
        reopened.scores.get_detector("fused", tuning).p_value(images), expected
    )
    detector = nbsupport.load_detector(
        study.directory / "detectors/fused.safetensors",
        nbsupport.load_model(study.directory),
        surrogate=nbsupport.load_surrogate(study.directory),
    )
    np.testing.assert_allclose(detector.p_value(images), expected)
    Image.fromarray((255 * images[0, 0]).round().byte().numpy()).save("image.png")
    Scanner(study.directory).write_csv([Path("image.png")], output := io.StringIO(), print)
    row = pd.read_csv(io.StringIO(output.getvalue())).iloc[0]
    assert (row.p_value, row.certified_radius) == (pytest.approx(expected[0], rel=1e-4), 0)


def test_other_surrogate_weights_change_the_detector_and_the_run_but_no_attack():
    def get_keys():
        study = create_study({"surrogate": SECOND_MODEL})
        entries = study.attacks.defer_examples("FGSM-0.3"), study.fitting.defer_scorer("fused")
        return [*(entry.key for entry in entries), study.output._record["hash"]]

    before = get_keys()
    torch.save(train_weights(2), "second.pt")
    assert list(np.equal(before, get_keys())) == [True, False, False]


@pytest.mark.parametrize("key", ["surrogate", "standard.transfer_model"])
def test_model_with_another_class_order_is_rejected_before_any_long_work(key):
    weights = train_weights(1)
    torch.save(
        weights | {name: weights[name].flip(0) for name in ("5.weight", "5.bias")}, "second.pt"
    )
    with pytest.raises(InputError, match=f"{key} has other classes.*another order"):
        create_study({key: SECOND_MODEL}).validate_inputs(["09"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"surrogate.pretraind": "resnet18"}, r"surrogate\.pretraind.*no such setting.*pretrained"),
        ({"surrogate.size": 64}, r"surrogate\.size should be left out"),
        ({"surrogate.shipped": True}, r"surrogate\.shipped should be false"),
        ({"surrogate.pretrained": "no_such_net"}, r"^surrogate: .*no_such_net"),
        ({"attacks.max_images": {"FGSM": 3}}, r"attacks\.max_images named 'FGSM'"),
    ],
)
def test_invalid_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        create_study(overrides).validate_inputs(["09"])


def test_transferred_attack_runs_on_the_named_model_and_on_max_images():
    study = create_study(
        {
            "standard": {"transfer_model": SECOND_MODEL, "eps": 0.3},
            "attacks": {"suites": ["one_step"], "only": [], "max_images": {"FGSM-transfer": 5}},
            "only_detectors": ["max_softmax"],
        }
    )
    indices = study.cnn.get_correct_indices("test")
    images, labels = study.cnn.images(indices[:5]), study.cnn.labels(indices[:5])
    source = study.classifiers["standard.transfer_model"].model
    expected = nbsupport.attack("fgsm", source, images, labels, eps=0.3).images
    torch.testing.assert_close(study.attacks.get_examples("FGSM-transfer").images, expected)
    assert len(study.attacks.get_examples("SmallFGSM-8/255").rows) == len(indices) > 5
    # The worst case is over the images that every attack ran on.
    assert set(study.save_results(study.scores.tune_detectors()).n_robust_oblivious) == {5}
