"""Casts between floating-point types, which round as torch's do. NumPy has no bfloat16, so that is done on its bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UsageError
from ..formats.non_finite import is_all_finite

CAST_DTYPES = ("float16", "bfloat16", "float32", "float64")
_BFLOAT16_NAN = 0x7FC0


def as_numbers(raw: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """A tensor's bytes as NumPy's numbers. None for a type that NumPy cannot hold, such as float8."""
    if dtype == "bfloat16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return raw.view(dtype) if dtype in np.sctypeDict else None


def cast(raw: NDArray[Any], saved_dtype: str, dtype: str, name: str) -> NDArray[Any]:
    """Raises UsageError where a finite value would become infinite."""
    if saved_dtype == dtype:
        return raw
    numbers = as_numbers(raw, saved_dtype)
    assert numbers is not None
    with np.errstate(all="ignore"):
        # From float64 to the short types by way of float32, as older torch does. Torch 2.16 rounds only once.
        wide = numbers.astype("float64" if dtype == "float64" else "float32", copy=False)
        result = _to_bfloat16(wide) if dtype == "bfloat16" else wide.astype(dtype, copy=False)
    if not is_all_finite(result.view(np.uint8).data, dtype, big_endian=False):
        after = as_numbers(result, dtype)
        assert after is not None
        overflowing = numbers[np.isfinite(numbers) & ~np.isfinite(after)]
        if len(overflowing):
            wider = {"float16": "bfloat16", "bfloat16": "float32"}.get(dtype, "float64")
            raise UsageError(
                f"{name} holds {overflowing[0]:.6g}, which would overflow in {dtype}. Choose a wider dtype, such "
                f"as {wider}"
            )
    return result


def _to_bfloat16(numbers: NDArray[Any]) -> NDArray[Any]:
    """To the nearest, and from a tie to the even one."""
    bits = numbers.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    result = rounded.astype(np.uint16)
    result[np.isnan(numbers)] = _BFLOAT16_NAN
    return result
