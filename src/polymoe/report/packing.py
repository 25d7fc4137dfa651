"""Arrays as short text, rounded to just the digits that the page shows. `assets/unpack.js` is the way back."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Packed = dict[str, Any]

_MIN_EXPONENT, _MAX_EXPONENT = -36, 35


def hundredths(values: ArrayLike) -> Packed:
    """For values from -1 to 1, and NaN."""
    return _pack("hundredths", np.nan_to_num(np.rint(np.multiply(values, 100)), nan=-128).astype(np.int8))


def integers(values: ArrayLike) -> Packed:
    """For values from 0 to 65,535."""
    array = np.asarray(values)
    return _pack("bytes", array.astype(np.uint8)) if array.max(initial=0) < 256 else _pack("words", array.astype("<u2"))


def significant(values: ArrayLike) -> Packed:
    """Three significant digits of values that are not negative. Code 0 is zero, 1 is NaN, and each exponent has 900."""
    array = np.asarray(values, np.float64)
    is_finite = np.isfinite(array)
    is_positive = is_finite & (array >= 10.0**_MIN_EXPONENT)
    positive = np.where(is_positive, array, 1).clip(max=10.0**_MAX_EXPONENT)
    exponent = np.floor(np.log10(positive))
    # Digits that round up to 1000 land on the next exponent's 100.
    codes = 2 + (exponent - _MIN_EXPONENT) * 900 + np.rint(positive / 10 ** (exponent - 2)) - 100
    return _pack("significant", np.where(is_positive, codes, ~is_finite).astype("<u2"))


def _pack(code: str, array: np.ndarray) -> Packed:
    return {"code": code, "shape": array.shape, "deflated": base64.b64encode(zlib.compress(array.tobytes())).decode()}
