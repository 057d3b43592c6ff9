import pytest
import torch
from torch import nn

from nbsupport import InputError
from nbsupport.models.architectures import Whitening, build_model
from nbsupport.models.network import Network
from nbsupport.models.training import shift_randomly, train_classifier
from tests.models.forms import FORMS, IMAGES, build_form


@pytest.mark.parametrize(
    ("name", "size", "million_parameters"),
    [
        ("simplenet", {}, 5.50),
        ("simplenet", {"width": 32}, 0.311),
        ("dualpath", {}, 47.75),
        ("densenet", {}, 1.02),
    ],
)
def test_default_architectures_have_published_parameter_counts(name, size, million_parameters):
    with torch.device("meta"):
        model = build_model(name, 3, 10, **size)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(
        million_parameters, rel=0.002
    )


@pytest.mark.parametrize(
    ("name", "depth", "optimiser"),
    [
        ("simplenet", 6, "sgd"),
        ("dualpath", 16, "muon"),
        ("densenet", 10, "muon"),
        ("airbench", 7, "muon"),
    ],
)
def test_small_architectures_exceed_chance_accuracy_after_training(name, depth, optimiser, study):
    model, cnn = build_model(name, 1, 10, depth=depth, width=8), study.cnn
    data = [
        (cnn.images(split, 640), cnn.labels(split)[:640]) for split in ("training", "validation")
    ]
    options = {"batch_size": 32, "learning_rate": 0.05, "shift": 0, "flip": True, "seed": 0}
    history = train_classifier(
        model, *data, epochs=3, optimiser=optimiser, device=torch.device("cpu"), **options
    )
    assert history.accuracy.iloc[-1] > 35
    assert not model.training


def test_shift_randomly_translates_each_image_independently():
    images = torch.zeros(200, 1, 9, 9)
    images[:, :, 4, 4] = 1
    positions = shift_randomly(images, 1, torch.Generator().manual_seed(0)).nonzero()[:, 2:]
    assert len(positions) == 200
    assert positions.unique(dim=0).tolist() == [[y, x] for y in (3, 4, 5) for x in (3, 4, 5)]


def test_whitening_decorrelates_patches(correct):
    layer = Whitening(1)
    layer.fit(correct[0])
    outputs = layer(correct[0])[:, :4, ::2, ::2].transpose(0, 1).flatten(1)
    assert torch.allclose(outputs.cov(), torch.eye(4), atol=0.02)


def test_network_folds_batch_norm_and_preserves_logits(model, correct):
    network = Network(model, correct[0])
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.module.modules())
    assert torch.allclose(network(correct[0]), model(correct[0]), atol=1e-4)


def test_unknown_layer_is_rejected_with_names_in_execution_order():
    network = Network(build_form(FORMS["plain"]), IMAGES)
    with pytest.raises(InputError, match=r"has no layer 'tail'.*'conv1', 'conv2', 'head'"):
        network.get_activations(IMAGES, ["tail"], torch.flatten)
