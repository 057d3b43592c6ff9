"""A surrogate without a certificate: a copy of the network, fine-tuned on adversarial examples."""

from functools import cached_property
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbsupport.models.adapter import LogitsAdapter
from nbsupport.models.copying import copy_module
from nbsupport.models.network import Network
from nbsupport.robust.distillation import (
    Recipe,
    compute_temperature,
    generate_batches,
    minimise_loss,
)
from nbsupport.storage import Stored


def _get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


class AdversarialSurrogate(Stored):
    """Other parameters and buffers for the network's own architecture."""

    weights: dict[str, Tensor]
    recipe: Recipe

    @cached_property
    def _networks_by_device(self) -> dict[torch.device, Network]:
        return {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def _build_network(self, network: Network, example: Tensor) -> Network:
        module = copy_module(network.original, network.device)
        for name, tensor in _get_named_tensors(module).items():
            tensor.copy_(self.weights[name])
        return Network(module, example.detach().clone())

    def compute_logits(self, network: Network, images: Tensor) -> Tensor:
        """Return the logits (N, classes) of `images`. `network` provides the architecture."""
        if network.device not in self._networks_by_device:
            self._networks_by_device[network.device] = self._build_network(network, images[:2])
        return self._networks_by_device[network.device](images)


def can_fine_tune(network: Network) -> bool:
    """Return whether the network has float32 parameters only, and a gradient."""
    dtypes = {parameter.dtype for parameter in network.original.parameters()}
    return dtypes == {torch.float32} and network.has_gradient


def _compute_weight_scale(parameter: Tensor) -> float:
    """Return the root mean square of `parameter`, or a floor, so that zeros are trained too."""
    return max(float(parameter.detach().square().mean().sqrt()), 0.01)


def train_adversarial_surrogate(
    network: Network, images: Tensor, recipe: Recipe
) -> AdversarialSurrogate:
    """Fine-tune a copy of the network to give perturbed images the logits of the clean ones.

    The perturbation is uniform noise and one sign step, each of ε (N-FGSM; de Jorge et al. 2022).
    """
    module = network.copy_model(network.device)
    for layer in module.modules():  # dropout and auxiliary outputs stay off
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()
    temperature = compute_temperature(network, images, recipe)
    batches = generate_batches(network, images, recipe)

    def compute_cross_entropy(batch: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(module(batch) / temperature, labels)

    def compute_loss(progress: float) -> Tensor:
        batch, network_logits = next(batches)
        soft_labels = (network_logits / temperature).softmax(1)
        noise = torch.empty(batch.shape).uniform_(-recipe.eps, recipe.eps).to(batch.device)
        start = (batch + noise).clamp(0, 1).requires_grad_()
        attack_loss = compute_cross_entropy(start, network_logits.argmax(1))
        (gradient,) = torch.autograd.grad(attack_loss, start)
        examples = (start.detach() + recipe.eps * gradient.sign()).clamp(0, 1)
        loss = compute_cross_entropy(examples, soft_labels)
        if recipe.clean_weight:
            loss = loss + recipe.clean_weight * compute_cross_entropy(batch, soft_labels)
        return loss

    # A step size relative to each tensor's magnitude suits any network's parametrisation.
    groups = [
        {
            "params": [weight.requires_grad_()],
            "lr": recipe.learning_rate * _compute_weight_scale(weight),
        }
        for weight in module.parameters()
    ]
    minimise_loss(groups, compute_loss, recipe)
    trained = module.module if isinstance(module, LogitsAdapter) else module
    weights = {name: value.detach().cpu() for name, value in _get_named_tensors(trained).items()}
    return AdversarialSurrogate(weights, recipe)
