"""A calibrated scorer: the result of `fit_detector` and `load_detector`."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nbsupport import storage
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import PREDICTED, Rule, Signals, check_calibration_size
from nbsupport.detectors.certificate import find_sufficient_values
from nbsupport.detectors.decision import CalibratedRule
from nbsupport.detectors.duplicates import index_distinct_images
from nbsupport.detectors.plugin_score import PluginScorer
from nbsupport.detectors.saved import SavedDetector
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.inputs import Array, convert_images
from nbsupport.models.identity import build_probe_image, hash_weights
from nbsupport.models.network import Network
from nbsupport.progress import show_progress
from nbsupport.torch_state import use_torch_defaults


class Detector(CalibratedRule):
    """A scorer with thresholds that flag, in expectation, at most `fp` of clean images.

    No predicted class gets more than 3 · `fp`, if it has at least 1/(3 · `fp`) - 1 calibration
    images. The rates hold for images from the distribution of the calibration images. Create a
    detector with `fit_detector` or `load_detector`. Its methods may be called from several threads.
    """

    def __init__(
        self,
        network: Network,
        scorer: Scorer,
        rule: Rule,
        validation_signals: Signals,
        calibration_signals: Signals,
        fp: float,
    ) -> None:
        super().__init__(rule, network.class_count, validation_signals, calibration_signals, fp)
        self.network, self.scorer = network, scorer
        # Hashed now, because the caller may continue to train the model before saving.
        self._weights_hash = hash_weights(network.original)

    def at(self, fp: float) -> "Detector":
        """Return a copy of this detector with another false-positive rate, without refitting.

        Parameters
        ----------
        fp : float
            The false-positive rate, between 0 and 1.

        Returns
        -------
        Detector
            A detector with the same scores and p-values.

        Raises
        ------
        InputError
            If there are fewer than 1/`fp` - 1 calibration images.
        """
        detector = copy.copy(self)
        detector._set_thresholds(fp)
        return detector

    def recalibrate_threshold(self, clean_images: Array) -> "Detector":
        """Return a copy of this detector that is calibrated on `clean_images`, without refitting.

        Parameters
        ----------
        clean_images : tensor or array of shape (N, C, H, W)
            They replace the calibration images. They must be new to the model and the detector,
            free of attacks, and distributed like the images to be checked. Duplicates count once.

        Returns
        -------
        Detector
            A detector with the same scores and `fp`. Its p-values, decisions and certified radii
            follow the new thresholds.

        Raises
        ------
        InputError
            If `clean_images` has another shape, dtype or range, or has fewer than 1/`fp` - 1
            distinct images, or if the detector could never flag.
        """
        images = self.network.validate_images(clean_images)
        indices = list(index_distinct_images(images, self.network.batch_size).values())
        check_calibration_size(len(indices), self.fp)
        signals, detector = self.compute_signals(images), copy.copy(self)
        # The same keys, since a file of format 1 is recognised by its lack of `PREDICTED`.
        detector._set_calibration({key: signals[key][indices] for key in self.calibration_signals})
        detector._set_thresholds(self.fp)
        detector.check_can_flag()
        return detector

    @use_torch_defaults()
    def compute_signals(self, images: Array) -> Signals:
        """Validate `images`, and return their (N,) signals that the rule reads, and `PREDICTED`."""
        return self.scorer.compute_signals_batched(
            self.network, self.network.validate_images(images), self.rule.signals
        )

    def score(self, images: Array) -> np.ndarray:
        """Compute the anomaly score of each image.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        float array of shape (N,)
            Higher is more suspicious.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        return self._combine_signals(self.compute_signals(images))

    def p_value(self, images: Array) -> np.ndarray:
        """Compute the conformal p-value of each image.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        float array of shape (N,)
            The smallest `fp` at which the image is flagged. It does not depend on `fp`.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        signals = self.compute_signals(images)
        return self.calibration.compute_p_values(self._combine_signals(signals), signals[PREDICTED])

    def flag(self, images: Array) -> np.ndarray:
        """Decide whether each image is adversarial.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        bool array of shape (N,)
            True where the p-value is at most `fp`.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        return self._flag_signals(self.compute_signals(images))

    def reason(self, images: Array) -> np.ndarray:
        """Name the signal that contributes most to each detection.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        str array of shape (N,)
            The signal name, or "" for an image that is not flagged.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        return self.verdicts(images)["reason"]

    def verdicts(self, images: Array) -> dict[str, np.ndarray]:
        """Compute the results of `p_value`, `flag` and `reason`, and the predictions, in one pass.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        dict of arrays of shape (N,)
            With the keys "p_value", "flagged", "reason" and "predicted", the model's class index.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        signals = self.compute_signals(images)
        scores = self._combine_signals(signals)
        p_values = self.calibration.compute_p_values(scores, signals[PREDICTED])
        flagged = p_values <= self.fp
        top_members = self.rule.find_top_member(signals, self._reference)
        return {
            "p_value": p_values,
            "flagged": flagged,
            "reason": np.where(flagged, top_members, ""),
            "predicted": signals[PREDICTED],
        }

    def find_certified_thresholds(self) -> Tensor:
        """Return for each class the value from which the certified signal alone causes a flag."""
        name = self.scorer.certified_signal
        assert name is not None
        return torch.from_numpy(
            find_sufficient_values(self._combine_signals, self.rule.signals, name, self.thresholds)
        )

    @use_torch_defaults()
    @torch.inference_mode(False)
    def certify_radius(self, images: Array) -> np.ndarray:
        """Compute the L∞ radius within which no attack can change a prediction undetected.

        It is a proof, for this `fp`, about every image in [0, 1] within that radius. It does not
        say that the prediction is right. Its one assumption is that the class which your model
        predicts has a logit within `tie_tolerance` (see the `repr`) of the largest one here.

        Parameters
        ----------
        images : tensor or array of shape (N, C, H, W)
            Floats in [0, 1] or uint8, with the shape of the training images.

        Returns
        -------
        float array of shape (N,)
            Multiples of 1/255. It is 0 for a flagged image, where nothing can be proven, and for
            every image if the detector has no certified robust surrogate.

        Raises
        ------
        InputError
            If `images` has another shape, dtype or range, or a score is not finite.
        """
        pixels, name = self.network.validate_images(images), self.scorer.certified_signal
        levels = np.zeros(len(pixels))
        if name is None or name not in self.rule.signals:
            return levels
        thresholds, signals = self.find_certified_thresholds(), self.compute_signals(pixels)
        unflagged, batch_size = (
            np.flatnonzero(~self._flag_signals(signals)),
            self.network.batch_size,
        )
        for start in show_progress(range(0, len(unflagged), batch_size), "Certifying"):
            indices = unflagged[start : start + batch_size]
            batch = convert_images(pixels[torch.from_numpy(indices)].cpu())
            classes = torch.from_numpy(signals[PREDICTED][indices])
            levels[indices] = self.scorer.certify_levels(
                self.network, batch, classes, thresholds
            ).numpy()
        return levels / 255

    @use_torch_defaults()
    def compute_evasion_loss(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) losses for an adaptive attack to minimise, and the (N,) decisions.

        `images` is one float32 batch in [0, 1], and the results are on its device. A p-value has
        no gradient, so the loss sums each raw signal's excess over its threshold for the predicted
        class, in clean standard deviations. It is positive for every flagged image, and has a
        gradient if the signals have one.
        """
        batch, names = ImageBatch(self.network, images.cpu()), self.rule.signals
        values = self.scorer.stack_signals(batch, names)
        loss = self._compute_excess(values, batch.predicted)
        signals = dict(zip(names, values.detach().numpy(), strict=True))
        flagged = self._flag_signals(signals | {PREDICTED: batch.predicted.numpy()})
        return loss.to(images.device), torch.from_numpy(flagged).to(images.device)

    @use_torch_defaults()
    def compute_surrogate_logits(self, images: Tensor) -> Tensor | None:
        """Return the robust surrogate's logits for one float32 batch, or None if there is none."""
        return self.scorer.compute_surrogate_logits(self.network, images)

    @use_torch_defaults()
    def save(self, path: str | Path) -> None:
        """Write the detector atomically as one safetensors file, without the model.

        Parameters
        ----------
        path : str or Path
            The file to create or replace. Missing parent directories are created.

        Raises
        ------
        InputError
            If the detector is a user's function.
        OSError
            If the file cannot be written. An existing file is then left unchanged.
        """
        require(
            not isinstance(self.scorer, PluginScorer),
            f"The detector {self.rule} is code, which a file cannot hold. Fit it in each process.",
        )
        probe_image = build_probe_image(self.network.shape)
        validation_signals, calibration_signals = (
            {name: torch.tensor(values) for name, values in signals.items()}
            for signals in (self.validation_signals, self.calibration_signals)
        )
        record = SavedDetector(
            self.scorer.select_signals(self.rule.signals),
            self.rule,
            validation_signals,
            calibration_signals,
            float(self.fp),
            self._weights_hash,
            probe_image,
            self.network(probe_image),
        )
        storage.save_file(record, Path(path).expanduser())

    def __repr__(self) -> str:
        image_count = len(self.calibration_scores)
        details = f"; {self.scorer.description}" if self.scorer.description else ""
        return f"Detector({self.rule}, fp={self.fp:g}, calibrated on {image_count} images{details})"
