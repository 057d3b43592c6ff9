"""Progress bars that leave nothing behind, in a terminal or in a notebook."""

import os
import sys
from collections.abc import Iterable
from io import StringIO
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
COMMAND_KERNEL_VARIABLE = "NBSUPPORT_COMMAND_KERNEL"  # set in the kernel of `nbsupport run`


class _NotebookBar(tqdm):
    """Draws in a display that it empties at the end. Text on stderr would leave a red strip."""

    _handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        self._handle = self._handle or display(display_id=True)
        self._handle.update({} if msg == "" else {"text/plain": str(self)}, raw=True)
        return True


def show_progress(items: Iterable[T], label: str) -> Iterable[T]:
    """Wrap `items` in a progress bar, delayed by 2 s so that fast or cached work prints nothing."""
    options = {"desc": f"  {label}", "delay": 2, "mininterval": 1, "leave": False, "ncols": 80}
    if not type(sys.stderr).__module__.startswith("ipykernel"):
        return tqdm(items, **options)
    if COMMAND_KERNEL_VARIABLE in os.environ:
        return tqdm(items, file=sys.__stderr__, **options)
    return _NotebookBar(items, file=StringIO(), **options)
