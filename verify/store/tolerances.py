"""Decide whether two numbers, vectors or timestamps are the same value after a save.

A relative tolerance suits only a small quantity such as a salience. For an epoch time it would span hours, and for a
large id or counter several units. Those are the same only if the later value is an actual rounding of the earlier one.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from verify.runtime.nodes import parse_timestamp

PRINTF_RELATIVE_TOLERANCE = 1e-5  # %g keeps six significant digits
PRINTF_ABSOLUTE_TOLERANCE = 1e-6  # %f keeps six decimals
MAX_FINITE_NUMBER = 1e300  # arithmetic on a larger value may overflow
MIN_LARGE_NUMBER = 1e5  # from here on, the relative tolerance would span a whole unit
_PRINTF_PRECISIONS = range(6, 18)  # significant digits, from %g to %.17g
_FLOAT32_PRECISIONS = (6, 7, 8, 9, 15, 16, 17)  # those with which a C float is printed
_MIN_EPOCH_SECONDS = 1e8  # in 1973; a smaller value is a duration or a logical clock
_TRUNCATED_UNITS_PER_SECOND = (1, 1000)  # conversion to seconds or milliseconds by integer division


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < MAX_FINITE_NUMBER


def is_vector(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and {int, float}.issuperset(map(type, value))


def is_close_vector(
    before: Sequence[float], after: Sequence[float], tolerance: float = PRINTF_RELATIVE_TOLERANCE
) -> bool:
    max_distance = tolerance * math.hypot(*before) + PRINTF_ABSOLUTE_TOLERANCE * math.sqrt(len(before))
    return len(before) == len(after) and math.dist(before, after) <= max_distance


def is_close_number(before: float, after: float) -> bool:
    """Return whether `after` is `before` as printf or a C float would keep it. Only zero is close to zero."""
    if not math.isclose(before, after, rel_tol=PRINTF_RELATIVE_TOLERANCE, abs_tol=PRINTF_ABSOLUTE_TOLERANCE):
        return False
    if abs(before) < MIN_LARGE_NUMBER:
        return bool(after) or not before
    if before == after or _is_rounding_of(before, after, _PRINTF_PRECISIONS):
        return True
    return _is_rounding_of(_round_to_float32(before), after, _FLOAT32_PRECISIONS)


def is_epoch_time(value: Any) -> bool:
    return (parse_timestamp(value) or 0) >= _MIN_EPOCH_SECONDS


def is_same_time(before: Any, after: Any) -> bool:
    """Return whether `after` is the timestamp `before` in any unit or format, exact or rounded by that format."""
    before_seconds = parse_timestamp(before)
    after_seconds = parse_timestamp(after)
    if before_seconds is None or after_seconds is None:
        return False
    if is_close_number(before_seconds, after_seconds):
        return True
    if before_seconds < _MIN_EPOCH_SECONDS:
        return False
    for scale in _TRUNCATED_UNITS_PER_SECOND:
        if abs(math.floor(before_seconds * scale) / scale - after_seconds) <= PRINTF_ABSOLUTE_TOLERANCE:
            return True
    if type(before) not in (int, float):
        return False
    # A C float rounds in binary, so its result depends on the stored unit.
    return _is_rounding_of(parse_timestamp(_round_to_float32(before)) or 0, after_seconds, _FLOAT32_PRECISIONS)


def _is_rounding_of(exact: float, rounded: float, precisions: Iterable[int]) -> bool:
    return any(abs(float(f"{exact:.{digits}g}") - rounded) <= PRINTF_ABSOLUTE_TOLERANCE for digits in precisions)


def _round_to_float32(number: float) -> float:
    return array("f", [number])[0]
