"""External models: timm architectures and users' modules, and their normalisation."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.errors import InputError, require
from nbsupport.models.checkpoints import StateDict, load_weights


class Normalise(nn.Module):
    """Subtracts a per-channel mean and divides by a per-channel standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer(
            "mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1), persistent=False
        )
        self.register_buffer(
            "std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1), persistent=False
        )

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def add_normalisation(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """Prepend per-channel normalisation to `model`. Layer names gain the prefix "model."."""
    return nn.Sequential(OrderedDict(normalise=Normalise(mean, std), model=model)).eval()


def get_input_channel_count(model: nn.Module) -> int | None:
    """Return the input channel count of the first convolution if it is 1 or 3, else None."""
    counts = (layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d))
    channel_count = next(counts, None)
    return channel_count if channel_count in (1, 3) else None


def _infer_timm_arguments(config: Any, state_dict: StateDict) -> dict[str, Any]:
    """Infer `num_classes` and `in_chans` from the weights of the layers that `config` names."""

    def find_weight(attribute: str) -> Tensor | None:
        names = getattr(config, attribute, None)
        suffix = f".{names[0] if isinstance(names, tuple | list) else names}.weight"
        keys = [key for key in state_dict if f".{key}".endswith(suffix)]  # wrappers add prefixes
        return state_dict[min(keys, key=len)] if keys else None

    arguments = {}
    if (classifier := find_weight("classifier")) is not None:
        arguments["num_classes"] = len(classifier)
    if (first_conv := find_weight("first_conv")) is not None:
        # A space-to-depth stem, as in TResNet, multiplies the channels by a power of 2.
        arguments["in_chans"] = 3 if first_conv.shape[1] % 3 == 0 else 1
    return arguments


def create_timm_model(
    name: str, arguments: Mapping[str, Any], state_dict: StateDict | None
) -> nn.Module:
    """Create timm's model `name` with its pretrained weights, or with `state_dict`.

    The class and channel counts are inferred from `state_dict`, unless `arguments` sets them.
    """
    import timm  # takes seconds, and most runs never need it

    require(
        timm.is_model(name),
        f"model.pretrained = {name!r} is not in timm.list_models(). An example: resnet18.a1_in1k.",
    )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tagged_names = timm.list_pretrained(name.partition(".")[0])
        raise InputError(
            f"timm has no weights for model.pretrained = {name!r}. Choose from: {tagged_names}."
        ) from error
    if state_dict is not None:
        arguments = _infer_timm_arguments(config, state_dict) | dict(arguments)
        return load_weights(timm.create_model(name, **arguments), state_dict)
    require(
        "num_classes" not in arguments,
        f"model.arguments.num_classes = {arguments.get('num_classes')} creates an untrained head. "
        "Remove it, or set model.weights too.",
    )
    try:
        return timm.create_model(name, pretrained=True, **arguments)
    except Exception as error:  # the hub's HTTP clients share no base class
        raise InputError(
            f"Could not load the weights of {name}. Run once with access to huggingface.co, or "
            f"copy its directory from another machine's ~/.cache/huggingface/hub. "
            f"timm's error: {error}"
        ) from error


def get_imagenet_classes(model: nn.Module) -> tuple[list[str], list[str]]:
    """Return the WordNet ids and the names of a pretrained timm model's classes."""
    import timm.data

    subset = timm.data.infer_imagenet_subset(model)
    if subset is None:
        raise InputError(
            "The model is not an ImageNet classifier. List its classes in model.classes."
        )
    classes = timm.data.ImageNetInfo(subset)
    names = [text.partition(",")[0] for text in classes.label_descriptions()]
    return list(classes.label_names()), names
