"""Running the evasion attacks of the Adversarial Robustness Toolbox (ART) on a torch classifier.

ART is imported lazily: the import takes seconds, and creates ~/.art.
"""

import math
import reprlib
import warnings
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbsupport.attacks.art_catalogue import get_attack_spec, is_targeted
from nbsupport.attacks.art_settings import resolve_settings
from nbsupport.attacks.balls import LinfBall, quantise_within_radius
from nbsupport.attacks.criterion import sample_random_targets
from nbsupport.attacks.pixels import quantise_images
from nbsupport.errors import InputError
from nbsupport.models.copying import copy_module
from nbsupport.models.network import Network
from nbsupport.models.probing import draw_noise
from nbsupport.seeding import use_seed

DRY_RUN_PASS_COUNT = 12  # enough to reach the main loop of the gradient and score-based attacks


class _StopDryRun(Exception):
    """Ends a dry run that has raised no error."""


class _PassLimit(nn.Module):
    """An identity layer that raises `_StopDryRun` after `DRY_RUN_PASS_COUNT` forward passes."""

    pass_count = 0

    def forward(self, images: Tensor) -> Tensor:
        self.pass_count += 1
        if self.pass_count > DRY_RUN_PASS_COUNT:
            raise _StopDryRun
        return images


class _Float32Cast(nn.Module):
    """Casts the float64 images that the decision-based attacks produce under NumPy 2."""

    def forward(self, images: Tensor) -> Tensor:
        return images.float()


def _import_art() -> ModuleType:
    with warnings.catch_warnings(action="ignore"):  # about optional back ends that are not used
        import art
    return art


def build_classifier(model: nn.Module, shape: tuple[int, ...], class_count: int) -> Any:
    """Wrap a copy of `model`, which maps images of `shape` to plain logits, in ART's estimator.

    It needs a copy because ART moves a model, and leaves hooks and gradients on it.
    """
    is_on_gpu = any(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    # ART calls a Sequential's children one by one. Nested, it keeps its own forward and hooks.
    return _import_art().estimators.classification.PyTorchClassifier(
        nn.Sequential(_Float32Cast(), copy_module(model)).eval(),
        nn.CrossEntropyLoss(),
        shape,
        class_count,
        clip_values=(0.0, 1.0),
        device_type="gpu" if is_on_gpu else "cpu",
    )


def _create_attack(
    name: str, settings: dict[str, Any], estimator: Any, batch_size: int, targeted: bool
) -> tuple[Any, dict[str, Any]]:
    """Return an instance of ART's class `name`, and the keyword arguments that it was given."""
    get_attack_spec(name)  # rejects an unsupported name
    attack_class = getattr(_import_art().attacks.evasion, name)
    common_settings = {"verbose": False, "batch_size": batch_size, "targeted": targeted}
    keywords = resolve_settings(attack_class, settings, common_settings)
    return attack_class(estimator, **keywords), keywords


def _run_from_starting_points(attack: Any, images: np.ndarray, one_hot: np.ndarray) -> np.ndarray:
    """Run a decision-based `attack` from the first adversarial noise image or other source image.

    An image without such a starting point is returned unchanged.
    """
    noise = np.random.rand(attack.init_size, *images.shape[1:])
    pool = np.concatenate([noise.astype(np.float32), images])
    predictions = attack.estimator.predict(pool, attack.batch_size).argmax(1)
    is_adversarial = (predictions == one_hot.argmax(1)[:, None]) == attack.targeted
    has_start, outputs = is_adversarial.any(1), images.copy()
    if has_start.any():
        starts = pool[is_adversarial.argmax(1)[has_start]]
        outputs[has_start] = attack.generate(
            images[has_start], one_hot[has_start], x_adv_init=starts
        )
    return outputs


@torch.enable_grad()
def _run_attack(attack: Any, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return ART's unrounded images. `classes` are the targets or the labels, as it expects."""
    spec = get_attack_spec(type(attack).__name__)
    one_hot = np.eye(attack.estimator.nb_classes, dtype=np.float32)[classes]
    if spec.needs_start:
        return _run_from_starting_points(attack, images, one_hot)
    group_keys = {"all": np.zeros_like(classes), "target": classes, "image": np.arange(len(images))}
    groups, outputs = group_keys[spec.grouping], images.copy()
    for mask in (groups == group for group in np.unique(groups)):
        # The shadow attack becomes targeted whenever it is given classes.
        omit_classes = spec.grouping == "image" and not attack.targeted
        outputs[mask] = attack.generate(images[mask], None if omit_classes else one_hot[mask])
    return outputs


def check_attack(name: str, settings: dict[str, Any], network: Network) -> None:
    """Start ART's attack class `name` on two noise images, and stop it after a few passes.

    ART checks many settings, image shapes and optional packages only once an attack runs, so this
    dry run finds those errors before any long work.

    Raises
    ------
    InputError
        If the attack is unsupported, or fails with these `settings` or this `network`.
    """
    if get_attack_spec(name).needs_gradient:
        network.require_gradient()
    shape, class_count, targeted = network.shape, network.class_count, is_targeted(name, settings)
    model = nn.Sequential(_PassLimit(), network.copy_model(network.device))
    images = draw_noise(2, *shape)
    classes = (network.predict(images) + targeted) % class_count
    try:
        with use_seed(0), suppress(_StopDryRun):
            estimator = build_classifier(model, shape, class_count)
            attack, _ = _create_attack(name, settings, estimator, 2, targeted)
            _run_attack(attack, images.numpy(), classes.numpy())
    except InputError:
        raise
    except Exception as error:  # ART raises every type, from AssertionError to ImportError
        raise InputError(
            f"ART's {name} fails with the settings {reprlib.repr(settings)}, for images of shape "
            f"{shape} and {class_count} classes. {type(error).__name__}: {error}"
        ) from error


def generate_examples(
    name: str,
    settings: dict[str, Any],
    estimator: Any,
    images: Tensor,
    labels: Tensor,
    *,
    targets: Tensor | None = None,
    fit_images: Tensor | None = None,
    batch_size: int = 64,
    seed: int = 0,
) -> Tensor:
    """Run ART's attack `name` on `images` (N, C, H, W), and return 8-bit images within its `eps`.

    A targeted attack without `targets` (N,) gets random ones. With `fit_images`, a universal
    perturbation is fitted on those and added to `images`. Global random state is restored.
    """
    if targets is None and is_targeted(name, settings):
        targets = sample_random_targets(labels, estimator.nb_classes, seed)
    sources = images.detach().cpu()
    with use_seed(seed):
        attack, keywords = _create_attack(
            name, settings, estimator, batch_size, targets is not None
        )
        if fit_images is None:
            classes = (labels if targets is None else targets).cpu().numpy()
            outputs = _run_attack(attack, sources.numpy(), classes)
        else:
            with torch.enable_grad():
                attack.generate(fit_images.cpu().numpy().copy())
            outputs = sources.numpy() + attack.noise
    adversarial = torch.from_numpy(outputs).float()
    # ART returns NaN where a gradient vanishes. Such an image counts as unchanged.
    is_finite = adversarial.isfinite().all((1, 2, 3), keepdim=True)
    adversarial = torch.where(is_finite, adversarial, sources)
    if not get_attack_spec(name).has_radius:
        return quantise_images(adversarial).to(images.device)
    eps, norm = keywords["eps"], keywords.get("norm", math.inf)
    if norm == math.inf:
        return LinfBall(sources, min(eps, 1)).project(adversarial).to(images.device)
    return quantise_within_radius(sources, adversarial.clamp(0, 1), eps, norm).to(images.device)
