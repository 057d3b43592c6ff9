"""Isolation from the caller's torch settings: default dtype and device, autocast and TF32."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_PRECISION_BACKENDS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn,
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.rnn,  # type: ignore[attr-defined]
)


def _restore_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # a backend that inherited its precision inherits it again
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _disable_reduced_precision(restore: ExitStack) -> None:
    """Make float32 operations use IEEE arithmetic, and push the undo steps onto `restore`.

    cuDNN defaults to TF32, which moves logits by up to 1e-2, differently for each batch size.
    """
    for backend in _PRECISION_BACKENDS:
        restore.callback(_restore_precision, backend, backend.fp32_precision)
    # The older flags raise when read while they contradict `fp32_precision`. So they are kept
    # consistent, unless the caller's own settings already contradict them.
    with suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        cudnn = torch.backends.cudnn
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    for backend in _PRECISION_BACKENDS:
        backend.fp32_precision = "ieee"


class _ProcessSettings:
    """Process-wide settings, applied by the first thread to enter and undone by the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._restore.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                _disable_reduced_precision(self._restore)
                # Compiled code ignores new hooks, and recompiles for each copy of a model.
                if "torch._dynamo" in sys.modules:  # else nothing is compiled; the import is slow
                    self._restore.enter_context(torch.compiler.set_stance("force_eager"))
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._restore.close()


_PROCESS_SETTINGS = _ProcessSettings()


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Run eagerly in IEEE float32, without autocast, and with the CPU as the default device.

    A re-entrant, thread-safe context manager and decorator. It restores the caller's settings.
    """
    with _PROCESS_SETTINGS, ExitStack() as thread_settings:
        if not torch.empty(0).is_cpu:  # faster than `get_default_device`
            thread_settings.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                thread_settings.enter_context(torch.autocast(device_type, enabled=False))
        yield
