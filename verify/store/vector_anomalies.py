"""Tell the loss of a field's vectors from re-embedding. The invariants of `numeric_anomalies` apply."""

import math
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from operator import mul
from typing import Any

from verify.runtime.nodes import (
    Node,
    get_field_text,
)
from verify.store.numeric_anomalies import (
    COLLAPSED,
    MIN_SAMPLE_COUNT,
    MISASSIGNED,
    ROUNDED,
    VECTOR_RECOMPUTED,
    ZEROED,
    NumericAnomalies,
    NumericChange,
    ValueLoader,
    find_decimal_step,
)
from verify.store.tolerances import (
    is_close_number,
    is_close_vector,
    is_vector,
)

_TRUNCATED = "was truncated"
_CORRUPTED = "was corrupted"

_MAX_ROUNDING_ERROR = 0.999  # as a share of one step
_MIN_VECTOR_LENGTH = 8  # a shorter list may form a pattern by chance
_MAX_VECTOR_SAMPLE_COUNT = 50
_SAMPLED_COMPONENT_COUNT = 64
_MOCK_EMBEDDER_DISTANCE = 0.25  # the gate's embedder has few vectors, and all are this near each other
_QUANTIZATION_TOLERANCE = 0.02  # covers half floats and 8-bit integers
_TRUNCATION_TOLERANCE = 1e-3
_FINGERPRINT_WEIGHTS = tuple(map(float, range(1, _SAMPLED_COMPONENT_COUNT + 1)))


def find_vector_anomalies(
    all_changes: list[NumericChange], load_values: ValueLoader, is_exact: bool
) -> NumericAnomalies:
    """Yield the anomalies of one vector field. Unless `is_exact`, a vector may be recomputed, at any length."""
    yield ZEROED, list(filter(_is_zeroed_vector, all_changes))
    changes = [change for change in all_changes if len(change.before) >= _MIN_VECTOR_LENGTH]
    yield _TRUNCATED, list(filter(_is_truncated_vector, changes))
    yield ROUNDED, list(filter(_is_rounded_vector, changes))
    if _have_collapsed_to_one_vector(changes):
        yield COLLAPSED, changes
    majority_anomalies = [
        (MISASSIGNED, _find_misassigned_vectors(changes, load_values)),
        (COLLAPSED, list(filter(_is_flattened_vector, changes))),
        (_CORRUPTED, list(filter(_is_corrupted_vector, changes))),
    ]
    if is_exact:
        majority_anomalies.append((ROUNDED, list(filter(_is_quantized_vector, changes))))
    for description, affected in majority_anomalies:
        if len(affected) * 2 > len(changes):
            yield description, affected
    if is_exact:
        yield VECTOR_RECOMPUTED, all_changes


def _have_collapsed_to_one_vector(changes: list[NumericChange]) -> bool:
    if len({tuple(change.before) for change in changes[:_MAX_VECTOR_SAMPLE_COUNT]}) <= MIN_SAMPLE_COUNT:
        return False
    if any(change.after != changes[0].after for change in changes):
        return False
    # An embedder with few vectors may give two texts the same one.
    return len({get_field_text(change.node, "content") for change in changes}) != 2


def _find_misassigned_vectors(changes: list[NumericChange], load_values: ValueLoader) -> list[NumericChange]:
    changes = [
        change for change in changes if not is_close_vector(change.before, change.after, _MOCK_EMBEDDER_DISTANCE)
    ]
    if not changes:
        return []
    values_by_fingerprint: dict[str, list[tuple[Node, Any]]] = defaultdict(list)
    for node, value in load_values():
        with suppress(TypeError, OverflowError):  # the value is not a vector
            values_by_fingerprint[_compute_fingerprint(value)].append((node, value))
    return [
        change
        for change in changes
        if _is_vector_of_other_text(change, values_by_fingerprint[_compute_fingerprint(change.after)])
    ]


def _is_vector_of_other_text(change: NumericChange, candidates: list[tuple[Node, Any]]) -> bool:
    """Require exactly one other text: equal texts have equal vectors, and a vector of many texts proves nothing."""
    sample = islice(((node, value) for node, value in candidates if is_vector(value)), MIN_SAMPLE_COUNT)
    texts = {
        get_field_text(node, "content") or node["id"]
        for node, vector in sample
        if is_close_vector(vector, change.after)
    }
    return len(texts) == 1 and get_field_text(change.node, "content") not in texts


def _compute_fingerprint(vector: list[float]) -> str:
    return f"{sum(map(mul, vector, _FINGERPRINT_WEIGHTS, strict=False)):.3g}"


def _is_zeroed_vector(change: NumericChange) -> bool:
    return any(change.before) and not any(change.after)


def _is_flattened_vector(change: NumericChange) -> bool:
    return len(set(change.after)) == 1 and len(set(change.before)) > 1


def _is_rounded_vector(change: NumericChange) -> bool:
    if len(change.before) != len(change.after) or not (step := find_decimal_step(change.after)):
        return False
    return all(
        abs(old - new) < step * _MAX_ROUNDING_ERROR for old, new in zip(change.before, change.after, strict=True)
    )


def _is_truncated_vector(change: NumericChange) -> bool:
    """Return whether only a prefix remains, with or without padding of zeros."""
    length = next((index for index in range(len(change.after), 0, -1) if change.after[index - 1]), 0)
    prefix = change.before[:length]
    return (
        any(change.before[length:])
        and any(prefix)
        and is_close_vector(prefix, change.after[:length], _TRUNCATION_TOLERANCE)
    )


def _is_corrupted_vector(change: NumericChange) -> bool:
    """Return whether over a third of the components remain, at their index, shifted by one or reversed."""
    after = change.after
    if len(change.before) != len(after):
        return False
    for aligned in (after, after[1:], [0, *after], after[::-1]):
        pairs = [(old, new) for old, new in zip(change.before[:_SAMPLED_COMPONENT_COUNT], aligned, strict=False) if old]
        if len({old for old, _ in pairs}) > MIN_SAMPLE_COUNT and sum(
            is_close_number(*pair) for pair in pairs
        ) * 3 > len(pairs):
            return True
    return False


def _is_quantized_vector(change: NumericChange) -> bool:
    """Return whether the vector is nearly the same, and was not merely rescaled."""
    if not is_close_vector(change.before, change.after, _QUANTIZATION_TOLERANCE):
        return False
    scale = math.hypot(*change.after) / (math.hypot(*change.before) or 1)
    return not is_close_vector([component * scale for component in change.before], change.after)
