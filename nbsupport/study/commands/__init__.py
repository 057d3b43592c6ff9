"""The implementation of `nbsupport run`, `scan` and `sweep`."""
