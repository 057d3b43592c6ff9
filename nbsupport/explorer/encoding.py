"""The compression of a page's data. static/data.js reverses it."""

import base64
import json
import zlib
from typing import Any

import numpy as np


def _compress_bytes(data: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    compressor = zlib.compressobj(strategy=strategy)
    return base64.b64encode(compressor.compress(data) + compressor.flush()).decode()


def encode_json(value: Any) -> str:
    """Return `value` as compressed JSON in base64, so no name in it can act as markup."""
    return _compress_bytes(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


def encode_integers(array: np.ndarray, is_increasing: bool = False) -> dict[str, Any]:
    """Encode an array of non-negative integers, as differences if its last axis `is_increasing`.

    All lowest bytes come first, then all second bytes and so on, which compresses best.
    """
    values = (np.diff(array, prepend=0) if is_increasing else array).astype(np.uint32)
    shifts = range(0, max(1, int(values.max(initial=0)).bit_length()), 8)
    data = b"".join((values >> shift).astype(np.uint8).tobytes() for shift in shifts)
    text = _compress_bytes(data, zlib.Z_RLE)  # on runs of zeros, it is both faster and smaller
    return {"shape": array.shape, "isIncreasing": is_increasing, "data": text}


def encode_percentages(rates: np.ndarray, is_increasing: bool = False) -> dict[str, Any]:
    """Encode `rates` in tenths of a percent, and NaN as 0."""
    tenths = (10 * np.nan_to_num(rates)).round(6).round()  # summation noise must not decide a tie
    return encode_integers(tenths, is_increasing)
