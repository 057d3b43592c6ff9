"""Benchmark networks, whose architectures the package was not optimised for."""

from functools import cache

import timm
import torch
from timm.models.vision_transformer import VisionTransformer

from nbsupport.seeding import use_seed


@torch.no_grad()
def compute_logits(model, images, batch_size):
    return torch.cat([model(batch) for batch in images.split(batch_size)])


def _train_model(study, build):
    """Train `build(channels, height, width)` for 300 Adam steps on the training split."""
    images, labels = study.cnn.images("training"), study.cnn.labels("training")
    with use_seed(0):
        model = build(*images.shape[1:])
        optimiser = torch.optim.Adam(model.parameters(), 2e-3)
        for indices in torch.randint(len(images), (300, 64)):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
            optimiser.step()
    return model.eval()


@cache
def train_small_models(study):
    """Return a transformer and a ResNet by name, trained briefly on the study's images."""
    builders = {
        "transformer": lambda channels, *size: VisionTransformer(
            size, 7, channels, 10, embed_dim=48, depth=3, num_heads=3
        ),
        "small ResNet": lambda channels, *size: timm.create_model(
            "test_resnet", in_chans=channels, num_classes=10
        ),
    }
    return {name: _train_model(study, build) for name, build in builders.items()}


def build_untrained_resnet(size, image_count):
    """Return a ResNet and `size`×`size` noise images, for timings independent of the weights."""
    with use_seed(0):
        name, class_count = ("resnet18", 1000) if size > 64 else ("test_resnet", 10)
        model = timm.create_model(name, num_classes=class_count).eval()
        images = torch.rand(image_count, 3, size, size).mul_(torch.rand(image_count, 3, 1, 1))
    # Centre the logits, so that the predictions cover many classes.
    model.fc.bias.data -= compute_logits(model, images[: 500 if size <= 64 else 8], 50).mean(0)
    return model, images


def iterate_networks(study):
    """Yield (name, model, images), with enough images to fit, calibrate and time a detector."""
    images = study.cnn.images("training", 1500)
    yield "the profile's CNN", study.cnn.model, images
    for name, model in train_small_models(study).items():
        yield name, model, images
    yield "ResNet-18, 224×224", *build_untrained_resnet(224, 200)
