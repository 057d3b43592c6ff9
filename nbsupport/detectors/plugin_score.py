"""A user's score function as a `Scorer`, under the autograd mode that it needs."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.user_code import InconclusiveError, attribute_errors

# In the last two modes the images require a gradient. Only a leaf gets `.grad` from `backward`,
# and only a non-leaf may be changed in place.
AutogradMode = Literal["no_grad", "enable_grad", "leaf", "non_leaf"]


class ScoreFunction:
    """Calls `function` on a copy of the images, one call at a time, and validates its result.

    The modes are the first that work on `probe_images`. So a score may take gradients itself, as
    ODIN does, and one that does not builds no graph.
    """

    def __init__(self, name: str, function: Callable[[Tensor], Any], probe_images: Tensor) -> None:
        self.name, self._function = name, function
        self._lock = threading.Lock()  # it may keep activations from hooks
        self.scoring_mode = self._find_scoring_mode(probe_images)
        self.gradient_mode = self._find_gradient_mode(probe_images)

    def _find_scoring_mode(self, images: Tensor) -> AutogradMode:
        errors = []
        for mode in ("no_grad", "enable_grad", "leaf"):
            try:
                self._call_function(images, mode)
            except InconclusiveError as error:
                errors.append(error)
            else:
                return mode
        raise errors[1]  # the mode of an ordinary call

    def _find_gradient_mode(self, images: Tensor) -> AutogradMode | None:
        for mode in ("leaf", "non_leaf"):
            # It may go through NumPy, detach the images, or free its graph.
            with suppress(InconclusiveError, RuntimeError):
                self._compute_gradient(images, mode)
                return mode
        return None

    @torch.inference_mode(False)
    def _call_function(self, images: Tensor, mode: AutogradMode) -> tuple[Tensor, Tensor]:
        """Return the (N,) scores, and the leaf tensor from which they were computed."""
        description = f"The detector {self.name}"
        leaf = images.detach().clone().requires_grad_(mode in ("leaf", "non_leaf"))
        with self._lock, torch.set_grad_enabled(mode != "no_grad"), attribute_errors(description):
            output = self._function(leaf.clone() if mode == "non_leaf" else leaf)
            scores = output if isinstance(output, Tensor) else torch.tensor(np.array(output))
        require(
            scores.dtype != torch.bool and not scores.is_complex(),
            f"{description} must return real-valued scores, not {scores.dtype}.",
        )
        scores = torch.atleast_1d(scores)
        require(
            scores.shape == (len(images),),
            f"{description} must return one score per image, but returned shape "
            f"{tuple(scores.shape)} for {len(images)} images.",
        )
        return scores.cpu().double(), leaf

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _compute_gradient(self, images: Tensor, mode: AutogradMode) -> tuple[Tensor, Tensor]:
        scores, leaf = self._call_function(images, mode)
        return scores.detach(), torch.autograd.grad(scores.sum(), leaf)[0]

    def __call__(self, images: Tensor) -> Tensor:
        """Return the float64 (N,) scores, with a gradient if `images` needs it and there is one."""
        if not (images.requires_grad and torch.is_grad_enabled() and self.gradient_mode):
            return self._call_function(images, self.scoring_mode)[0].detach()
        # The caller's graph is kept apart, so that a `backward` in the function cannot reach it.
        scores, gradient = self._compute_gradient(images, self.gradient_mode)
        gradient = gradient.nan_to_num(0, 0, 0)  # such as that of a square root at 0
        return scores + (gradient * (images - images.detach())).sum((1, 2, 3))


class PluginScorer(Scorer):
    """It holds code, so it is fitted in each process and never saved."""

    score_images: ScoreFunction

    @property
    def description(self) -> str:
        if self.score_images.gradient_mode:
            return ""
        return "its score has no gradient, so adaptive attacks can only query it"

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule((f"own/{self.score_images.name}",))]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        return [self.score_images(batch.images)]
