"""Check that the fields of new nodes have the types that a store's existing nodes give them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from verify.runtime.nodes import FieldRole, Node, classify_field
from verify.store.compare import Change, FieldChange
from verify.store.field_diff import is_volatile
from verify.store.tolerances import is_number

_MIN_SAMPLE_COUNT = 10  # fewer values establish no type
# A real store has some nodes from a wrapper that passed the kinds, the label and the rankings in the wrong order.
_MIN_TYPE_SHARE = 0.9
_FREE_TEXT_KEYS = ("id", "content")
_KIND_KEYS = ("node_type", "tier")
_SWAPPABLE_KEYS = ("node_type", "tier", "label", "tags")
_RARE_VALUE_DIVISOR = 50  # a value is rare if at most one node in this many has it
_TYPICAL_VALUE_FACTOR = 4  # a value is typical of a field if it is this much more frequent there than in another
_MIN_TYPICAL_VALUE_COUNT = 5
# An integer that is read as a float's bits is nearly zero, and the reverse is huge.
_MIN_RANKING = 1e-300
_MAX_RANKING = 1e9
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_CONTAINER_PATTERN = re.compile(r'\[\s*(["\d{\[].*)?\]|\{\s*(".*)?\}', re.S)


class TypeProfile:
    """The usual type of each field of `reference_nodes`, and the counts of its string values."""

    def __init__(self, reference_nodes: Sequence[Node], volatile: Collection[str] = ()) -> None:
        self._expected_types: dict[str, tuple[str, object]] = {}  # a type's description, and an example value
        self._string_counts: dict[str, Counter[str]] = {}
        for key in sorted(set[str]().union(*reference_nodes).difference(_FREE_TEXT_KEYS)):
            if is_volatile((key,), tuple(volatile)) or classify_field(key) is FieldRole.TRANSIENT:
                continue
            values = [value for node in reference_nodes if (value := node.get(key)) is not None and value != ""]
            if len(values) >= _MIN_SAMPLE_COUNT:
                self._add_field(key, values)

    def _add_field(self, key: str, values: list[Any]) -> None:
        value_counts = Counter(() if type(value) in (list, dict) else value for value in values)
        type_counts = Counter[str]()
        for value, count in value_counts.items():
            type_counts[_describe_type(key, value)] += count
        usual_type, count = type_counts.most_common(1)[0]
        if count >= len(values) * _get_min_type_share(key):
            example = next(value for value in values if _describe_type(key, value) == usual_type)
            self._expected_types[key] = usual_type, example
        self._string_counts[key] = Counter(
            {value: count for value, count in value_counts.items() if type(value) is str}
        )

    def find_mismatches(self, nodes: Sequence[Node]) -> list[Change]:
        """Return a change for each node with a field of an unexpected type or, failing that, with swapped fields."""
        changes = []
        for node in nodes:
            if fields := tuple(self._iter_type_mismatches(node)) or tuple(self._iter_swapped_fields(node)):
                changes.append(Change("changed", node, fields))
        return changes

    def _iter_type_mismatches(self, node: Node) -> Iterator[FieldChange]:
        for key, (expected_type, example) in self._expected_types.items():
            if node.get(key) in (None, ""):
                continue
            actual_type = _describe_type(key, node[key])
            if actual_type != expected_type:
                yield FieldChange(key, f"holds {actual_type} where the store has {expected_type}", example, node[key])

    def _iter_swapped_fields(self, node: Node) -> Iterator[FieldChange]:
        """Yield each kind whose value is rare in the store, while another field holds a value typical of that kind."""
        for key in _KIND_KEYS:
            if not self._is_rare_string(key, node.get(key)):
                continue
            for other_key in _SWAPPABLE_KEYS:
                if other_key != key and self._is_typical_string(node.get(other_key), key, other_key):
                    yield FieldChange(key, f"is swapped with {other_key}", node[other_key], node[key])

    def _is_rare_string(self, key: str, value: object) -> bool:
        counts = self._string_counts.get(key)
        return counts is not None and isinstance(value, str) and counts[value] * _RARE_VALUE_DIVISOR <= counts.total()

    def _is_typical_string(self, value: object, key: str, other_key: str) -> bool:
        """Return whether `value` is typical of the field `key` and not of the field `other_key`."""
        if not isinstance(value, str):
            return False
        counts = self._string_counts[key]
        other_count = self._string_counts.get(other_key, counts)[value]
        return counts[value] >= _MIN_TYPICAL_VALUE_COUNT and counts[value] > _TYPICAL_VALUE_FACTOR * other_count


def _get_min_type_share(key: str) -> float:
    return _MIN_TYPE_SHARE if key in (*_KIND_KEYS, "label") or classify_field(key) is FieldRole.RANKING else 1


def _describe_type(key: str, value: Any) -> str:
    if isinstance(value, str):
        if _CONTAINER_PATTERN.fullmatch(value):
            return "a list"
        return "a number" if _NUMBER_PATTERN.fullmatch(value) else "a text"
    if type(value) in (list, dict, tuple):
        return "a list"
    if classify_field(key) is not FieldRole.RANKING or type(value) not in (int, float):
        return "a number"
    if not is_number(value) or value > _MAX_RANKING:
        return "an out-of-range number"
    return "zero" if value < _MIN_RANKING else "a number"
