"""Tell the loss of a field's numbers from decay and strengthening.

Invariants:
- One changed number rarely proves a loss, so each detector takes all changes of one field.
- A detector yields (description, changes) from the most specific anomaly to the least. A change takes the first
  description that includes it, and a change that none includes is healthy.
- The field's values in the whole store are read lazily, since that costs a pass over the store.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any
lazy from statistics import median_low

from msgspec import Struct

from verify.runtime.nodes import (
    CATEGORY_KEYS,
    FieldRole,
    Node,
    classify_field,
    get_creation_time,
    get_field_text,
    get_node_type,
    parse_timestamp,
)
from verify.store.tolerances import (
    PRINTF_ABSOLUTE_TOLERANCE,
    PRINTF_RELATIVE_TOLERANCE,
    is_epoch_time,
    is_number,
)
from verify.store.tolerances import is_close_number as is_close_number

VECTOR_RECOMPUTED = "was recomputed"
TIME_SHIFTED = "was shifted by a constant offset"
ZEROED = "was zeroed"
COLLAPSED = "collapsed to one value"
ROUNDED = "lost precision"
MISASSIGNED = "has another node's value"
_REORDERED = "lost its order"
_STEEP_DROP = "dropped faster than decay"

MIN_SAMPLE_COUNT = 4  # fewer values may form a pattern by chance
_LARGE_MAJORITY = 0.9  # leaves room for the nodes that a boot recalled or wrote

# Decay
_HOUR_SECONDS = 3600
_MIN_HALF_LIFE_SECONDS = _HOUR_SECONDS  # no plausible decay is faster
_MIN_SECONDS_TO_FLOOR = 20 * _HOUR_SECONDS  # before decay may have reached a lower bound
_MIN_SECONDS_TO_ZERO = 600 * 24 * _HOUR_SECONDS  # before decay may print as zero
_STEEP_DROP_FACTOR = 10
_MAX_ISOLATED_DROP_COUNT = 20  # each costs a pass over the store

# Collapse to one value
_MIN_COLLAPSED_SPREAD = 0.01  # relative; closer values may merge by rounding
_MIN_FULL_COLLAPSE_COUNT = 20  # in a smaller store, every value may reach a bound
_FLOOR_DIVISOR = 3  # a lower bound lies in the lowest third of the field's range

# Rounding
_DECIMAL_STEPS = (1, 0.1, 0.01, 0.001, 0.0001)
_STEP_TOLERANCE = 1e-7  # the relative error of a C float
_DELTA_DECIMALS = 7  # differences that agree to this many decimals are equal
_MIN_ROUNDED_VARIETY = 3  # fewer distinct results or differences suggest a bound or a constant step

# Values of other nodes, and order
_MAX_SINGLE_COINCIDENCE = 0.25  # the probability that one value equals another node's by chance
_MAX_JOINT_COINCIDENCE = 2e-3  # the same for all values together
_TIE_TOLERANCE = 0.02  # relative; closer values may change order by ordinary decay
# Chance inverts half of the pairs. Uneven decay inverts up to a quarter, plus a sampling error.
_MAX_DECAY_INVERSION_RATE = 0.25
_INVERSION_SAMPLING_ERROR = 1.1  # divided by the square root of the pair count
_MIN_SHUFFLE_INVERSION_RATE = 0.35

# Timestamps
_MAX_OFFSET_ERROR_SECONDS = 0.0005  # below the resolution of a clock in milliseconds
_MIN_SHIFTED_SPAN_SECONDS = 0.1  # times that are closer together may come from one pass over the store


class NumericChange(Struct, frozen=True, eq=False):
    node: Node  # the earlier version of the node that the value belongs to
    before: Any
    after: Any
    has_timestamp_change: bool = False  # one of the node's timestamps changed too


type NumericAnomalies = Iterator[tuple[str, Sequence[NumericChange]]]
type ValueLoader = Callable[[], list[tuple[Node, Any]]]  # returns each earlier value of the field, with its node


class ScalarAnomalyDetector:
    """Finds the anomalies among the changes of one numeric field."""

    def __init__(
        self,
        key: str,
        changes: list[NumericChange],
        load_values: ValueLoader,
        get_newest_time: Callable[[], float],
        elapsed_seconds: float,
    ) -> None:
        self._is_ranking = classify_field(key) is FieldRole.RANKING
        self._changes = changes
        self._load_values = load_values
        self._get_newest_time = get_newest_time
        self._elapsed_seconds = elapsed_seconds

    @cached_property
    def _node_values(self) -> list[tuple[Node, Any]]:
        return self._load_values()

    @cached_property
    def _changed_node_identities(self) -> set[int]:
        return {id(change.node) for change in self._changes}

    @cached_property
    def _earlier_values(self) -> list[float]:
        values = [value for _, value in self._node_values if is_number(value)]
        return values or [change.before for change in self._changes]

    def find_anomalies(self) -> NumericAnomalies:
        changes = self._changes
        if self._elapsed_seconds > _MIN_SECONDS_TO_ZERO:
            changes = [change for change in changes if not 0 <= change.after < PRINTF_ABSOLUTE_TOLERANCE]
        yield ZEROED, self._find_zeroed(changes)
        if not self._is_ranking:
            yield TIME_SHIFTED, find_shifted_times(changes)
            if all(map(_is_counter_increment, changes)):
                return
        yield ROUNDED, self._find_rounded(changes)
        yield MISASSIGNED, self._find_misassigned(changes)
        yield COLLAPSED, self._find_collapsed(changes)
        if _is_shuffled(changes):
            yield _REORDERED, changes
        if self._is_ranking:
            yield from self._find_steep_drops(changes)

    def _find_zeroed(self, changes: list[NumericChange]) -> list[NumericChange]:
        """Return any ranking that became zero or negative. For another field, most non-zero values must be zeroed."""
        if self._is_ranking:
            return [change for change in changes if change.after == 0 or change.after < 0 < change.before]
        zeroed = [change for change in changes if change.after == 0]
        return zeroed if zeroed and len(zeroed) * 2 > sum(map(bool, self._earlier_values)) else []

    def _find_steep_drops(self, changes: list[NumericChange]) -> NumericAnomalies:
        drops = [change for change in changes if change.after * _STEEP_DROP_FACTOR < change.before]
        yield _STEEP_DROP, list(filter(self._exceeds_fastest_decay, drops))
        # Decay that is applied only when a node is used must record the time of that use.
        unexplained_drops = [drop for drop in drops if not drop.has_timestamp_change]
        yield _STEEP_DROP, list(filter(self._is_isolated_drop, unexplained_drops[:_MAX_ISOLATED_DROP_COUNT]))

    def _exceeds_fastest_decay(self, drop: NumericChange) -> bool:
        decayed_value = drop.before * 0.5 ** (self._compute_age(drop) / _MIN_HALF_LIFE_SECONDS)
        return bool(drop.after * _STEEP_DROP_FACTOR < decayed_value)

    def _is_isolated_drop(self, drop: NumericChange) -> bool:
        """Return whether nodes of the same category, as old and as long unused, are unchanged, unlike in decay."""
        changed = self._changed_node_identities
        if len(changed) * 2 > len(self._earlier_values) or not any(node is drop.node for node, _ in self._node_values):
            return False
        if self._is_label_wide_change(drop.node.get("label")):
            return False
        peers = list(self._iter_peers(drop))
        changed_count = sum(id(peer) in changed for peer in peers)
        return len(peers) >= MIN_SAMPLE_COUNT and changed_count <= (1 - _LARGE_MAJORITY) * len(peers)

    def _is_label_wide_change(self, label: Any) -> bool:
        nodes = [node for node, _ in self._node_values if node.get("label") == label]
        return sum(id(node) in self._changed_node_identities for node in nodes) > max(1, len(nodes) / 2)

    def _iter_peers(self, drop: NumericChange) -> Iterator[Node]:
        """Yield the other nodes of the same category with a much higher value and no later timestamp."""
        timestamps = _get_timestamps(drop.node)
        for node, value in self._node_values:
            if node is drop.node or any(node.get(key) != drop.node.get(key) for key in CATEGORY_KEYS):
                continue
            if (
                type(value) in (int, float)
                and value > _STEEP_DROP_FACTOR * drop.after
                and _is_no_later(node, timestamps)
            ):
                yield node

    def _compute_age(self, change: NumericChange) -> float:
        """Return the node's age in seconds. A runtime may apply the decay of that whole period at once."""
        creation_time = get_creation_time(change.node)
        if not creation_time:
            return math.inf
        return self._elapsed_seconds + max(self._get_newest_time() - creation_time, 0)

    def _find_rounded(self, changes: list[NumericChange]) -> list[NumericChange]:
        step = find_decimal_step([change.after for change in changes])
        if not step or not _has_varied_results(changes):
            return []
        rounded = [
            change
            for change in changes
            if abs(change.after - change.before) < step and not _is_multiple(change.before, step)
        ]
        precise_count = sum(not _is_multiple(value, step) for value in self._earlier_values)
        return rounded if len(rounded) > _LARGE_MAJORITY * precise_count else []

    def _find_misassigned(self, changes: list[NumericChange]) -> list[NumericChange]:
        """Return the changes to a value that one other node had. Steps of decay also do that, but keep the order."""
        if len(changes) < 2 or _is_monotonic_drift(changes):
            return []
        value_counts = Counter(f"{value:g}" for value in self._earlier_values)
        misassigned = [change for change in changes if value_counts[f"{change.after:g}"] == 1]
        if len(misassigned) * 2 < len(changes) or _is_monotonic_drift(misassigned):
            return []
        return misassigned if self._is_beyond_coincidence(misassigned, len(value_counts)) else []

    def _is_beyond_coincidence(self, changes: list[NumericChange], distinct_count: int) -> bool:
        new_values = [change.after for change in changes]
        step = find_decimal_step(new_values) or PRINTF_RELATIVE_TOLERANCE
        possible_count = (max(self._earlier_values) - min(self._earlier_values)) / step + 1
        probability = distinct_count / possible_count
        return probability < _MAX_SINGLE_COINCIDENCE and probability ** len(set(new_values)) < _MAX_JOINT_COINCIDENCE

    def _find_collapsed(self, changes: list[NumericChange]) -> list[NumericChange]:
        """Return the changes that gave distinct values one value, except at a ceiling or a floor of decay."""
        changes_by_value: dict[float, list[NumericChange]] = defaultdict(list)
        for change in changes:
            changes_by_value[change.after].append(change)
        lowest_value = min(changes_by_value, default=0)
        collapsed = []
        for value, group in changes_by_value.items():
            if not _has_distinct_origins(group):
                continue
            is_floor = value == lowest_value and value <= max(self._earlier_values) / _FLOOR_DIVISOR
            unexplained = self._exclude_changes_to_bound(value, group, is_floor)
            if len({change.before for change in unexplained}) >= MIN_SAMPLE_COUNT:
                collapsed += unexplained
        return collapsed

    def _exclude_changes_to_bound(
        self, value: float, group: list[NumericChange], is_floor: bool
    ) -> list[NumericChange]:
        """Leave out the nodes that were strengthened up to a ceiling, or that had time to decay to a floor."""
        may_all_have_decayed = is_floor and self._elapsed_seconds > _MIN_SECONDS_TO_FLOOR
        if self._is_full_collapse(value, group) and not may_all_have_decayed:
            return group
        drops = [change for change in group if change.after < change.before]
        return list(filter(self._is_early_drop_to_floor, drops)) if is_floor else drops

    def _is_early_drop_to_floor(self, drop: NumericChange) -> bool:
        return self._compute_age(drop) < _MIN_SECONDS_TO_FLOOR and drop.before > 2 * drop.after

    def _is_full_collapse(self, value: float, group: list[NumericChange]) -> bool:
        total_count = len(self._earlier_values)
        remaining_count = sum(earlier != value for earlier in self._earlier_values) - len(group)
        return remaining_count < (1 - _LARGE_MAJORITY) * total_count and total_count >= _MIN_FULL_COLLAPSE_COUNT


def find_shifted_times(changes: Sequence[NumericChange]) -> list[NumericChange]:
    """Return the changes that moved distinct epoch times by one offset, as a time zone error does.

    A refresh sets a time to the clock's, which is later than every earlier value. So a forward offset counts only if
    it is shorter than the span of the earlier values.
    """
    offsets = {change: _compute_time_offset(change) for change in changes if is_epoch_time(change.before)}
    if not offsets:
        return []
    median_offset = median_low(offsets.values())
    shifted = [change for change, offset in offsets.items() if abs(offset - median_offset) < _MAX_OFFSET_ERROR_SECONDS]
    times = {_parse_seconds(change.before) for change in shifted}
    min_span = max(median_offset, _MIN_SHIFTED_SPAN_SECONDS)
    return shifted if len(times) >= MIN_SAMPLE_COUNT and max(times) - min(times) > min_span else []


def _compute_time_offset(change: NumericChange) -> float:
    return _parse_seconds(change.after) - _parse_seconds(change.before)


def _parse_seconds(value: Any) -> float:
    return parse_timestamp(value) or 0


def _get_timestamp_keys(node: Node) -> list[str]:
    return [key for key in node if classify_field(key) is FieldRole.TIMESTAMP]


def _get_timestamps(node: Node) -> dict[str, float]:
    return {key: seconds for key in _get_timestamp_keys(node) if (seconds := parse_timestamp(node[key])) is not None}


def _is_no_later(node: Node, timestamps: dict[str, float]) -> bool:
    return all(_parse_seconds(node.get(key)) <= seconds for key, seconds in timestamps.items())


def _is_counter_increment(change: NumericChange) -> bool:
    return type(change.before) is type(change.after) is int and change.after > change.before


def _has_varied_results(changes: list[NumericChange]) -> bool:
    results = {change.after for change in changes}
    deltas = {round(change.after - change.before, _DELTA_DECIMALS) for change in changes}
    return min(len(results), len(deltas)) >= _MIN_ROUNDED_VARIETY


def _has_distinct_origins(changes: list[NumericChange]) -> bool:
    values = {change.before for change in changes}
    return len(values) >= MIN_SAMPLE_COUNT and max(values) - min(values) >= _MIN_COLLAPSED_SPREAD * abs(max(values))


def _is_monotonic_drift(changes: Sequence[NumericChange]) -> bool:
    """Return whether all values moved in one direction and nearly all kept their order."""
    if len({change.after > change.before for change in changes}) != 1:
        return False
    sorted_changes = sorted(changes, key=lambda change: change.before)
    inversion_count: int = sum(lower.after > higher.after for lower, higher in pairwise(sorted_changes))
    return inversion_count <= (1 - _LARGE_MAJORITY) * len(changes)


def _is_shuffled(changes: list[NumericChange]) -> bool:
    """Compare only neighbours in tier, type and each timestamp, since decay may depend on any of those."""
    if len(changes) <= MIN_SAMPLE_COUNT or _is_monotonic_drift(changes):
        return False
    return all(_is_shuffled_by_time(changes, key) for key in _get_timestamp_keys(changes[0].node) or [""])


def _is_shuffled_by_time(changes: list[NumericChange], timestamp_key: str) -> bool:
    def get_sort_key(change: NumericChange) -> tuple[str, str, float]:
        node = change.node
        return get_field_text(node, "tier"), get_node_type(node), _parse_seconds(node.get(timestamp_key))

    pair_count = 0
    inversion_count = 0
    for first, second in pairwise(sorted(changes, key=get_sort_key)):
        if math.isclose(first.before, second.before, rel_tol=_TIE_TOLERANCE) or is_close_number(
            first.after, second.after
        ):
            continue
        pair_count += 1
        if (first.before < second.before) != (first.after < second.after):
            inversion_count += 1
    if pair_count < MIN_SAMPLE_COUNT:
        return False
    decay_rate = _MAX_DECAY_INVERSION_RATE + _INVERSION_SAMPLING_ERROR / math.sqrt(pair_count)
    return inversion_count / pair_count > max(_MIN_SHUFFLE_INVERSION_RATE, decay_rate)


def find_decimal_step(values: Sequence[float]) -> float | None:
    """Return the largest of _DECIMAL_STEPS of which all `values` are multiples."""
    return next((step for step in _DECIMAL_STEPS if all(_is_multiple(value, step) for value in values)), None)


def _is_multiple(value: float, step: float) -> bool:
    return abs(math.remainder(value, step)) <= _STEP_TOLERANCE * abs(value)
