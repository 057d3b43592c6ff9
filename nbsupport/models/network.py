"""A validated, frozen and optimised copy of a classifier, which all attacks and detectors use."""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.batching import Batcher
from nbsupport.errors import InputError, require
from nbsupport.inputs import Array, check_images, convert_images
from nbsupport.models.activations import capture_layer_inputs, list_layer_names
from nbsupport.models.adapter import CallingConvention, LogitsAdapter
from nbsupport.models.copying import check_module, copy_and_freeze, copy_module
from nbsupport.models.memory import fit_batch_size
from nbsupport.models.optimisation import InferenceOptimiser, can_optimise, set_memory_format
from nbsupport.models.precision import build_bfloat16_adapter, has_native_bfloat16
from nbsupport.models.probing import build_adapter, build_probe, find_gradient_failure
from nbsupport.torch_state import use_torch_defaults

# Pixels in `Network.batch_size` images. On a CPU, small batches keep the activations in cache.
_BATCH_PIXELS = {"cpu": 64 * 28 * 28, "cuda": 512 * 32 * 32}
BATCHES_PER_CHUNK = 8  # an attack holds a chunk at a time, and a GPU runs it in one pass if it fits
LOGITS = ""  # no layer has this name
Objectives = Callable[[Tensor, slice], Tensor]


def _convert_batch(batch: Tensor) -> Tensor:
    """Convert `batch` to float32. One that already is keeps its values and its autograd graph."""
    return batch if batch.dtype == torch.float32 else convert_images(batch)


def _check_logits(logits: Tensor) -> Tensor:
    require(logits.isfinite().all(), "The model returned NaN or infinite logits.")
    return logits


def _compute_input_gradients(objectives: Tensor, images: Tensor) -> Tensor:
    """Return the gradients (k, N, C, H, W) of `objectives`, (N,) or (N, k), for `images`."""
    totals = [objectives.sum()] if objectives.ndim == 1 else objectives.sum(0).unbind()
    # The last pass frees the activations, whose memory the next batch then finds in cache.
    gradients = [
        torch.autograd.grad(total, images, retain_graph=total is not totals[-1])[0]
        for total in totals
    ]
    return torch.stack(gradients)


class Network:
    """A private copy of `model` in eval mode, with the same logits, gradients and layers.

    Its methods are thread-safe. They take any number of images, uint8 or float, on any device,
    and return float32 results on that device.

    `batch_size` depends only on the image size and the type of device, so callers can group their
    work and random draws by it. On CUDA, the passes themselves are sized by the free memory.

    Parameters
    ----------
    model : torch.nn.Module
        Maps images (N, C, H, W) in [0, 1] to logits. It is not modified, and the copy does not
        follow later changes to it.
    example : Tensor or array
        Images of the shape that later calls use. The first few are used to validate the model.
    feature_layers : sequence of str
        The layers that detectors read by default, instead of evenly spaced ones.
    single_pass : bool
        Skip the optimisation if `example` is one batch, since one pass would not amortise it.

    Raises
    ------
    InputError
        If the model does not run on `example`, does not return logits, is random, or returns an
        output that depends on the other images in the batch.
    """

    @use_torch_defaults()
    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        example: Array,
        feature_layers: Sequence[str] = (),
        single_pass: bool = False,
    ) -> None:
        check_module(model)
        self._examples = convert_images(example[:8]).clone()
        first_image = self._examples[:1]
        self.original, self._feature_layers = model, list(feature_layers)
        self.device = next(chain(model.parameters(), model.buffers(), [first_image])).device
        self.shape = tuple(first_image.shape[1:])
        batch_pixels = _BATCH_PIXELS.get(self.device.type, _BATCH_PIXELS["cuda"])
        self.batch_size = max(4, batch_pixels // first_image[0, 0].numel())
        # Hooks, and whatever the model stores on itself, belong to one forward pass at a time.
        self._lock = threading.RLock()
        self._has_seen_gradient = False
        self._probe = build_probe(first_image.to(self.device))
        module, optimiser = copy_and_freeze(model), InferenceOptimiser()
        is_amortised = not single_pass or len(example) > self.batch_size
        is_optimised = is_amortised and can_optimise(module)
        # Validation and optimisation share their pass over a single image.
        run_image = optimiser.record_reference if is_optimised else LogitsAdapter.forward
        self._adapter, logits = build_adapter(module, self._probe, run_image)
        self.class_count = logits.shape[1]
        self._convention = self._adapter.convention  # before the optimisation changes it
        if is_amortised:
            # After it frees a block this large, glibc reuses activations' memory between batches.
            torch.empty(2**25 - 2**16, dtype=torch.uint8)
        if is_optimised:
            optimiser.optimise_adapter(self._adapter, model, self._probe, logits)
        self._batcher = Batcher(self.batch_size)
        if is_amortised and self.device.type == "cuda":
            max_size = BATCHES_PER_CHUNK * self.batch_size
            self._batcher = Batcher(fit_batch_size(self._adapter, self._probe, max_size))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def module(self) -> nn.Module:
        """The optimised copy. It has the original's layer names and output type."""
        return self._adapter.module

    @cached_property
    @use_torch_defaults()
    @torch.inference_mode(False)
    def bfloat16_copy(self) -> "Network | None":
        """A faster copy for sign steps, if the device has bfloat16 and the model agrees with it."""
        if not has_native_bfloat16(self.device):
            return None
        with self._lock:
            adapter = build_bfloat16_adapter(self._adapter, self._examples.to(self.device))
        if adapter is None:
            return None
        network = copy.copy(self)
        network._adapter, network._batcher = adapter, copy.copy(self._batcher)
        network._lock, network._has_seen_gradient = self._lock, True
        return network

    @torch.inference_mode(False)
    def copy_model(self, device: torch.device | str = "cpu") -> nn.Module:
        """Return an unoptimised copy in eval mode that maps float32 images to (N, classes) logits.

        It is for code that may modify it. It is wrapped only if the model needs converting.
        """
        module = copy_module(self.original, torch.device(device))
        is_standard = self._convention == CallingConvention()
        return module if is_standard else LogitsAdapter(module, self._convention)

    def validate_images(self, images: Array) -> Tensor:
        """Return `check_images(images)`, which is neither converted nor copied, if shapes match."""
        batch = check_images(images)
        shape = tuple(batch.shape[1:])
        require(shape == self.shape, f"Expected images of shape {self.shape}, not {shape}.")
        return batch

    def _compute_logits(self, batch: Tensor) -> Tensor:
        batch = _convert_batch(batch.to(self.device))
        with self._lock:
            try:
                return self._adapter(batch)
            except RuntimeError as error:
                is_contiguous = self._adapter.memory_format == torch.contiguous_format
                if is_contiguous or isinstance(error, torch.OutOfMemoryError):
                    raise
                # A branch that the probe did not take may call `view`, which needs this format.
                set_memory_format(self._adapter, torch.contiguous_format)
                return self._adapter(batch)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits (N, classes)."""
        batches = self._batcher.run_batches(
            lambda indices: self._compute_logits(images[indices]), len(images)
        )
        logits = torch.cat([batch_logits for _, batch_logits in batches])
        return _check_logits(logits).to(images.device)

    def predict(self, images: Tensor) -> Tensor:
        """Return the predicted class indices (N,)."""
        return self(images).argmax(1)

    def predict_proba(self, images: Tensor) -> Tensor:
        """Return the softmax in float64, since in float32 it is 1 from a logit gap of 17."""
        return self(images).double().softmax(1)

    @cached_property
    @use_torch_defaults()
    @torch.inference_mode(False)
    def gradient_failure(self) -> str | None:
        """Why the model has no input gradient, as a clause; None if it has one."""
        with self._lock:
            return find_gradient_failure(self._adapter, self._probe)

    @property
    def has_gradient(self) -> bool:
        """Whether gradient-based attacks can run on the model."""
        return self._has_seen_gradient or self.gradient_failure is None

    def require_gradient(self) -> None:
        """Raise `InputError` unless the model has an input gradient."""
        if not self.has_gradient:
            raise InputError(
                f"A gradient-based attack cannot run on this model: {self.gradient_failure}. Use "
                "a gradient-free attack such as 'square', attack the float model, or give the "
                "non-differentiable step a straight-through gradient."
            )

    @staticmethod
    def check_gradients(gradients: Tensor) -> None:
        """Raise `InputError` unless `gradients`, or sums of them, are finite."""
        require(gradients.sum().isfinite(), "The model returned NaN or infinite gradients.")

    @use_torch_defaults()
    @torch.enable_grad()
    def compute_gradients(
        self, images: Tensor, objectives: Objectives, check_finite: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, and the input gradients (k, N, C, H, W) of k objectives per image.

        `objectives(logits, indices)` maps the logits of `images[indices]` to (n,) or (n, k).
        Raises `InputError` if the model has no gradient. Without `check_finite`, a call does not
        wait for the device once a gradient has been seen, and the caller must `check_gradients`.
        """
        if self._convention.splits_batches:  # a quantised model's may be partial
            self.require_gradient()

        def run_batch(indices: slice) -> tuple[Tensor, Tensor]:
            batch = _convert_batch(images[indices]).detach().requires_grad_()
            logits = self._compute_logits(batch)
            return logits.detach(), _compute_input_gradients(objectives(logits, indices), batch)

        try:
            outputs = [output for _, output in self._batcher.run_batches(run_batch, len(images))]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            self.require_gradient()
            raise
        logits, gradients = outputs[0]
        if len(outputs) > 1:
            all_logits, all_gradients = zip(*outputs, strict=True)
            logits, gradients = torch.cat(all_logits), torch.cat(all_gradients, 1)
        if check_finite:
            self.check_gradients(gradients)
        # Only an all-zero gradient costs the passes that separate saturation from a broken graph.
        self._has_seen_gradient = self._has_seen_gradient or bool(gradients.any())
        self.require_gradient()
        return logits, gradients

    @cached_property
    def layers(self) -> list[str]:
        """The names of the convolutions and linear layers, in execution order."""
        batch = self._probe[:1] if self._convention.splits_batches else self._probe
        names = list_layer_names(self.module)
        with self._lock, capture_layer_inputs(self.module, names, Tensor.detach) as layer_inputs:
            self._compute_logits(batch)
        layers = [name for name, values in layer_inputs.items() if len(values) == len(batch)]
        require(
            layers,
            "This detector reads activations, but the model calls no nn.Conv2d or nn.Linear that "
            "takes hooks. For a TorchScript or exported model, pass the original module, or "
            "choose a detector that reads only logits, such as 'feature_squeezing'.",
        )
        return layers

    def resolve_layer_names(self, names: str | Sequence[str] | None) -> list[str]:
        """Return the layer names for a detector's `layers` setting; the defaults for None."""
        return [names] if isinstance(names, str) else list(names or self.select_default_layers())

    def select_default_layers(self, max_count: int = 5) -> list[str]:
        """Return up to `max_count` evenly spaced layers, except the one that reads the image."""
        if self._feature_layers:
            return self._feature_layers
        hidden_layers = self.layers[1:] or self.layers
        indices = torch.linspace(len(hidden_layers) - 1, 0, max_count).round().long().unique()
        return [hidden_layers[index] for index in indices]

    @use_torch_defaults()
    def get_activations(
        self,
        images: Tensor,
        layers: Sequence[str],
        summary: Callable[[Tensor], Tensor],
        *,
        logits: bool = False,
    ) -> dict[str, Tensor]:
        """Return `summary` of the input of each of `layers`; with `logits`, also key `LOGITS`."""
        for name in layers:
            if name not in self.layers:
                raise InputError(
                    f"The model has no layer {name!r}. Choose layers from: {self.layers}."
                )

        def run_batch(indices: slice) -> dict[str, Tensor]:
            batch, outputs = images[indices], {}
            capture = capture_layer_inputs(self.module, layers, summary, stop_early=not logits)
            with self._lock, capture as summaries:
                outputs[LOGITS] = _check_logits(self._compute_logits(batch))
            for name in layers:
                if len(summaries.get(name, ())) < len(batch):
                    raise InputError(
                        f"The model skips layer {name!r} for some images. Set the detector's "
                        f"layers to those of {self.layers} that always run."
                    )
                outputs[name] = summaries[name][: len(batch)]  # a single image may be padded
            return outputs

        batcher = Batcher(1) if self._convention.splits_batches else self._batcher
        batches = [outputs for _, outputs in batcher.run_batches(run_batch, len(images))]
        keys = [LOGITS, *layers] if logits else layers
        return {key: torch.cat([batch[key] for batch in batches]).to(images.device) for key in keys}


def compute_channel_means(activations: Tensor) -> Tensor:
    """Average feature maps (N, C, H, W) or tokens (N, T, C) to (N, C). Vectors are unchanged."""
    if activations.ndim == 2:
        return activations
    return activations.mean((2, 3) if activations.ndim == 4 else 1)
