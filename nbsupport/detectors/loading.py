"""Opening a saved detector for the model that it was fitted for."""

from pathlib import Path

import torch
from torch import nn

from nbsupport import storage
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.saved import SavedDetector
from nbsupport.torch_state import use_torch_defaults


@use_torch_defaults()
@torch.inference_mode(False)
def load_detector(
    path: str | Path, model: nn.Module, *, surrogate: nn.Module | None = None
) -> Detector:
    """Load a detector that `Detector.save` wrote. No code from the file is executed.

    Parameters
    ----------
    path : str or Path
        The detector file.
    model : torch.nn.Module
        The classifier that the detector was fitted for. It is copied, and never modified.
    surrogate : torch.nn.Module, optional
        The second classifier, if the detector was fitted with one. It is copied too.

    Returns
    -------
    Detector
        The detector, with the false-positive rate that it was saved with.

    Raises
    ------
    InputError
        If the file is missing, corrupt or of a newer format, if `model` or `surrogate` has other
        weights or returns other logits than at fitting, or if `surrogate` is missing.
    """
    record = storage.load_record(SavedDetector, Path(path).expanduser(), "saved detector")
    network = record.build_network(model, path)
    record.attach_surrogate(surrogate, path)
    validation_signals, calibration_signals = (
        {name: values.numpy() for name, values in signals.items()}
        for signals in (record.validation_signals, record.calibration_signals)
    )
    return Detector(
        network, record.scorer, record.rule, validation_signals, calibration_signals, record.fp
    )
