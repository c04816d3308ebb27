"""What the description of a recorded value says of it, and how two descriptions compare."""

import math
from collections.abc import Iterable

from ..base.dtypes import is_floating
from ..recording.resume_events import TELLING, mark_of
from ..recording.state_events import Value

_LEAST_COSINE = 0.7
# bfloat16 keeps 8 bits, and below this float16 has few digits or none.
_COARSEST_ROUNDING, _SMALLEST = 2**-8, 2**-24


def is_tensor(value: Value) -> bool:
    """A tensor of one element counts as a number."""
    return value.shape is not None and math.prod(value.shape) > 1


def is_telling(value: Value) -> bool:
    """Whether no other value would equal it by chance."""
    if (number := number_of(value)) is not None:
        return not number.is_integer()
    # The moments of an embedding may be zero in all but a few rows.
    is_sparse = value.digest.startswith("#") and value.digest != "#0" and set(value.sample or ()) == {0}
    return is_sparse or mark_of(value).startswith(TELLING)


def number_of(value: Value | None) -> float | None:
    try:
        return float(value.digest) if value else None
    except ValueError:
        return None


def differs(a: Value, b: Value) -> bool:
    return a.digest != b.digest or (a.digest.startswith("#") and a.shape != b.shape)


def sample_pairs(a: Value, b: Value | None) -> list[tuple[float, float]]:
    """The elements that were read at the same places of both."""
    return list(zip(a.sample or (), b.sample or (), strict=False)) if b and a.shape == b.shape else []


def is_rounded(exact: Value, other: Value) -> bool:
    """Whether the other may be the same tensor in fewer bits."""
    pairs = sample_pairs(exact, other) if is_floating(other.dtype or "") else []
    return bool(pairs) and all(math.isclose(a, b, rel_tol=_COARSEST_ROUNDING, abs_tol=_SMALLEST) for a, b in pairs)


def is_cast(saved: Value, live: Value) -> bool:
    return saved.dtype != live.dtype and is_rounded(saved, live)


def is_far(pairs: Iterable[tuple[Value, Value]]) -> bool:
    """Whether live tensors have nothing in common with saved ones, unlike after a clamp or a little noise."""
    samples = [pair for saved, live in pairs for pair in sample_pairs(saved, live)]
    product = sum(a * b for a, b in samples)
    lengths = math.hypot(*(a for a, _ in samples)) * math.hypot(*(b for _, b in samples))
    return bool(samples) and product <= _LEAST_COSINE * lengths
