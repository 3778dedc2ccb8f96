"""Compare two versions of one record, value by value.

Invariants:
- Only values of the earlier version are examined. An added field is never a difference.
- NUMERIC_CHANGE and TIME_CHANGE are provisional: `compare` decides on them from all changes of that field. Every other
  difference is a loss.
- No volatile pattern applies to `id` or `content`, and their text is never decoded.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from typing import Any

from msgspec import Struct

from verify.runtime.nodes import FieldRole, Node, classify_field, normalize_key, parse_timestamp
from verify.store.file_metadata import is_file_metadata
from verify.store.lenient_json import StoreParseError, parse_json
from verify.store.rows import NO_MATCH, convert_row_to_record, is_numeric_list, match_rows
from verify.store.tolerances import (
    MAX_FINITE_NUMBER,
    MIN_LARGE_NUMBER,
    is_close_number,
    is_close_vector,
    is_epoch_time,
    is_same_time,
    is_vector,
)
from verify.store.tolerances import is_number as is_number

type FieldPath = tuple[str, ...]
type LeafValues = dict[FieldPath, Any]
type RecordPair = tuple[Node, Node]

LIST_ITEM_KEY = "[]"  # in a path: any item of a list
NODE_ID_KEY = "*"  # in a generalized path: any node's id
CHANGED = "changed"
VANISHED = "vanished"
NUMERIC_CHANGE = "moved"  # a number or a vector: a loss only if it is part of an anomaly
TIME_CHANGE = "time moved"  # a mutable timestamp: a loss only if the whole field was shifted

_EMPTY_VALUES: tuple[object, ...] = (None, "", [], {})
_VERBATIM_PATHS = (("id",), ("content",))
_NUMERIC_REFERENCE_KEYS = ("", "0", "id", "node_id", "to", "target")  # under other keys, an integer is a quantity
_CREATION_TIME_KEY_PATTERN = re.compile(r"(created|creation|born|birth|occurred|happened|first)\w*|ctime")
_ESCAPED_BYTES_PATTERN = re.compile("([\udc80-\udcff]+)")
_MAX_RENAME_SAMPLE_COUNT = 200  # records, and fields of each; bounds the cost of rename detection
_MAX_RENAME_DRIFT = 0.05  # a number may drift in the same boot that renames its field
_MAX_CONSTANT_VECTOR_SYMBOL_COUNT = 4  # an encoded vector with so few distinct characters is zeroed or constant
_BASE64_GROUP_LENGTH = 4  # truncation may alter the last group


class FieldDifference(Struct, frozen=True):
    path: FieldPath
    description: str
    before: Any
    after: Any


class RecordDiffer(Struct, frozen=True):
    volatile_fields: tuple[str, ...]
    is_exact: bool
    deleted_ids: Collection[str]  # a reference to a deleted node may be deleted with it
    is_table_diff: bool = False
    nodes_by_id: Mapping[str, Node] = {}  # a table may be keyed by node id

    def generalize_path(self, path: FieldPath) -> FieldPath:
        """Return `path` with NODE_ID_KEY for each node id."""
        if not self.nodes_by_id:
            return path
        return tuple(NODE_ID_KEY if key in self.nodes_by_id else key for key in path)

    def diff_pairs(self, pairs: Sequence[RecordPair], parent_path: FieldPath = ()) -> list[list[FieldDifference]]:
        """Return the differences of each pair. It takes many pairs to show that a field was renamed."""
        renamed_paths = self.detect_renamed_fields(pairs, parent_path)
        differences_by_pair = []
        for pair in pairs:
            before_leaves, after_leaves = _collect_unequal_leaves(*pair, parent_path)
            differences: list[FieldDifference] = []
            for path, before in before_leaves.items():
                after_path = path if path in after_leaves else renamed_paths.get(path, path)
                differences += self._diff_values(path, before, after_leaves.get(after_path))
            differences_by_pair.append(differences)
        return differences_by_pair

    def detect_renamed_fields(
        self, pairs: Sequence[RecordPair], parent_path: FieldPath = ()
    ) -> dict[FieldPath, FieldPath]:
        """Map each removed path to the added path that holds its value in most of a sample of `pairs`."""
        removal_counts = Counter[FieldPath]()
        match_counts = Counter[tuple[FieldPath, FieldPath]]()
        for pair in pairs[:: len(pairs) // _MAX_RENAME_SAMPLE_COUNT + 1]:
            before_leaves, after_leaves = _collect_unequal_leaves(*pair, parent_path)
            removed_paths, added_paths = _find_removed_and_added_paths(before_leaves, after_leaves)
            removal_counts.update(removed_paths)
            for old_path in removed_paths:
                for new_path in added_paths:
                    if self._is_renamed_value(old_path, before_leaves[old_path], after_leaves[new_path]):
                        match_counts[old_path, new_path] += 1
        renamed_paths: dict[FieldPath, FieldPath] = {}
        for (old_path, new_path), match_count in match_counts.most_common():
            if match_count * 2 > removal_counts[old_path] and new_path not in renamed_paths.values():
                renamed_paths.setdefault(old_path, new_path)
        return renamed_paths

    def _is_renamed_value(self, path: FieldPath, before: Any, after: Any) -> bool:
        if is_number(before) and is_number(after) and not has_role(path, FieldRole.TIMESTAMP):
            return bool(abs(before - after) <= _MAX_RENAME_DRIFT * abs(before))
        if is_vector(before) and is_vector(after) and has_role(path, FieldRole.VECTOR):
            return True
        exact_differ = RecordDiffer((), True, self.deleted_ids)
        return not any(exact_differ._diff_values(path, before, after))

    def _diff_values(self, path: FieldPath, raw_before: Any, raw_after: Any) -> Iterator[FieldDifference]:
        if raw_before == raw_after or raw_before in _EMPTY_VALUES or self._is_ignored(path, raw_before):
            return
        before, after = _decode_for_comparison(path, raw_before, raw_after)
        if before in _EMPTY_VALUES or before == after:
            return
        yield from self._diff_decoded_values(path, before, after, raw_before, raw_after)

    def _diff_decoded_values(
        self, path: FieldPath, before: Any, after: Any, raw_before: Any, raw_after: Any
    ) -> Iterator[FieldDifference]:
        if isinstance(before, dict) and isinstance(after, dict):
            yield from self.diff_pairs([(before, after)], path)[0]
        elif isinstance(before, list) and not is_numeric_list(before):
            yield from self._diff_rows(path, before, after if isinstance(after, list) else [], raw_after)
        elif description := self._describe_change(self.generalize_path(path), before, after):
            if description == NUMERIC_CHANGE:
                yield FieldDifference(path, description, before, after)
            else:
                yield FieldDifference(path, description, raw_before, raw_after)

    def _is_ignored(self, path: FieldPath, value: Any) -> bool:
        if is_volatile(path, self.volatile_fields):
            return True
        if not self.is_table_diff:
            return has_role(path, FieldRole.DERIVED)
        if any(key in self.deleted_ids for key in path) or (type(value) is str and value in self.deleted_ids):
            return True
        return (LIST_ITEM_KEY not in path and is_file_metadata(path, value)) or _is_derived_table_value(path, value)

    def _describe_change(self, path: FieldPath, before: Any, after: Any) -> str | None:
        """Return the description of a change to a scalar or a vector, or None if the change is allowed."""
        if type(before) in (int, float) and not is_number(before):
            return None  # NaN and infinity are not JSON, so no save has to keep them
        if has_role(path, FieldRole.TRANSIENT) and not self.is_exact and not isinstance(before, str):
            return None
        if after is None:
            return _describe_removal(path, before)
        if isinstance(before, list):
            return self._describe_vector_change(path, before, after)
        if _is_timestamp(path, before):
            return self._describe_time_change(path, before, after)
        return self._describe_scalar_change(path, before, after)

    def _describe_scalar_change(self, path: FieldPath, before: Any, after: Any) -> str | None:
        if isinstance(before, bool) and after in (0, 1):
            may_be_set = not (before or self.is_exact or self.is_table_diff)
            return None if may_be_set else CHANGED
        if is_number(before) and (is_number(after) or type(after) is bool):
            return self._describe_number_change(path, before, after)
        return None if _is_equivalent_text(path, before, after) else CHANGED

    def _describe_vector_change(self, path: FieldPath, before: list[float], after: Any) -> str | None:
        if not _is_finite_vector(before):
            return None
        if not (is_vector(after) and _is_finite_vector(after)):
            return CHANGED if any(before) else None
        if not has_role(path, FieldRole.VECTOR) and max(map(abs, before)) >= MIN_LARGE_NUMBER:
            return self._describe_large_numbers_change(before, after)
        return None if is_close_vector(before, after) else NUMERIC_CHANGE

    def _describe_large_numbers_change(self, before: list[float], after: list[float]) -> str | None:
        """Compare a list of ids or times item by item, since a relative distance would hide a change."""
        if len(before) == len(after) and all(map(is_close_number, before, after, strict=True)):
            return None
        return CHANGED if self.is_exact else NUMERIC_CHANGE

    def _describe_time_change(self, path: FieldPath, before: Any, after: Any) -> str | None:
        """Allow no change to a creation time: it is part of the memory, and `keep` and `older_than` depend on it."""
        before_seconds = parse_timestamp(before)
        if not before_seconds or is_same_time(before, after):
            return None
        if self.is_exact or _CREATION_TIME_KEY_PATTERN.fullmatch(get_normalized_key(path)):
            return CHANGED
        is_reset = (parse_timestamp(after) or 0) < before_seconds / 2
        return CHANGED if is_reset else TIME_CHANGE

    def _describe_number_change(self, path: FieldPath, before: float, after: float) -> str | None:
        is_identifier = self._is_identifier(path, before, after)
        if is_close_number(before, after) and not is_identifier:
            return None
        if self.is_table_diff and LIST_ITEM_KEY not in path and type(before) is type(after) is int and after > before:
            return None  # a counter that the save itself increments
        return CHANGED if self.is_exact or is_identifier else NUMERIC_CHANGE

    def _is_identifier(self, path: FieldPath, before: float, after: float) -> bool:
        """Return whether `before` is a whole number that names something, and so is not a quantity."""
        if type(before) is not int:
            return before.is_integer() and abs(before) >= MIN_LARGE_NUMBER and has_role(path, FieldRole.CATEGORY)
        if has_role(path, FieldRole.CATEGORY):
            return True
        is_row_field = self.is_table_diff and LIST_ITEM_KEY in path
        return is_row_field and not has_role(path, FieldRole.COUNTER) and type(after) is int

    def _diff_rows(
        self, path: FieldPath, before: list[Any], after: list[Any], raw_after: Any
    ) -> Iterator[FieldDifference]:
        """Compare two lists in any order."""
        missing_rows, added_rows = self._find_missing_and_added_rows(before, after)
        matches = match_rows(missing_rows, added_rows)
        if NO_MATCH in matches and not self._has_lost_only_deleted_vectors(before, after):
            yield FieldDifference(path, VANISHED if raw_after is None else CHANGED, before, raw_after)
        pairs = [
            (convert_row_to_record(row), convert_row_to_record(added_rows[index]))
            for row, index in zip(missing_rows, matches, strict=True)
            if index != NO_MATCH
        ]
        for differences in self.diff_pairs(pairs, (*path, LIST_ITEM_KEY)):
            yield from differences

    def _find_missing_and_added_rows(self, before: list[Any], after: list[Any]) -> tuple[list[Any], list[Any]]:
        """Leave out a row that refers to a deleted node, such as an edge that is stored inside its source node."""
        before_rows = {repr(row): row for row in before}
        after_rows = {repr(row): row for row in after}
        missing_rows = [
            row for text, row in before_rows.items() if text not in after_rows and not self._refers_to_deleted_node(row)
        ]
        return missing_rows, [row for text, row in after_rows.items() if text not in before_rows]

    def _has_lost_only_deleted_vectors(self, before: list[Any], after: list[Any]) -> bool:
        """Allow for a table without ids that has one vector for each node, in the order of the nodes."""
        return self.is_table_diff and is_vector(before[0]) and len(before) - len(after) <= len(self.deleted_ids)

    def _refers_to_deleted_node(self, row: Any) -> bool:
        return any(
            str(value) in self.deleted_ids
            for key, value in convert_row_to_record(row).items()
            if isinstance(value, str) or (type(value) is int and key in _NUMERIC_REFERENCE_KEYS)
        )


@lru_cache(maxsize=4096)
def has_role(path: FieldPath, role: FieldRole) -> bool:
    return classify_field(get_normalized_key(path)) is role


def get_normalized_key(path: FieldPath) -> str:
    """Return the innermost field name of `path`, in snake case."""
    return normalize_key(next((key for key in reversed(path) if key not in ("", NODE_ID_KEY, LIST_ITEM_KEY)), ""))


@lru_cache(maxsize=4096)
def is_volatile(path: FieldPath, patterns: tuple[str, ...]) -> bool:
    """Return whether a pattern matches the dotted name of the field or of one of its ancestors."""
    if path in _VERBATIM_PATHS:
        return False
    dotted_names = accumulate((key for key in path if key not in ("", LIST_ITEM_KEY)), "{}.{}".format)
    return any(name == pattern or fnmatchcase(name, pattern) for name in dotted_names for pattern in patterns)


def encode_with_surrogates(text: str) -> bytes:
    """Encode `text` so that a lone surrogate gives the same bytes, whether stored as `\\ud83c` or as raw bytes."""
    segments = _ESCAPED_BYTES_PATTERN.split(text)  # those at odd indexes are the escaped bytes
    return b"".join(
        segment.encode(errors="surrogateescape" if index % 2 else "surrogatepass")
        for index, segment in enumerate(segments)
    )


def _collect_unequal_leaves(before: Node, after: Node, parent_path: FieldPath) -> tuple[LeafValues, LeafValues]:
    return dict(_iter_unequal_leaves(before, after, parent_path)), dict(
        _iter_unequal_leaves(after, before, parent_path)
    )


def _iter_unequal_leaves(record: Node, other: Node, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Flatten an object that `other` lacks, so that a field which moved into or out of it is seen as renamed."""
    for key, value in record.items():
        if key not in other and isinstance(value, dict):
            yield from _iter_unequal_leaves(value, {}, (*path, key))
        elif key not in other or other[key] != value:
            yield (*path, key), value


def _find_removed_and_added_paths(before: LeafValues, after: LeafValues) -> tuple[list[FieldPath], list[FieldPath]]:
    removed_paths = [path for path in before if path not in after and before[path] not in _EMPTY_VALUES]
    added_paths = [path for path in after if before.get(path) in _EMPTY_VALUES]
    return removed_paths[:_MAX_RENAME_SAMPLE_COUNT], added_paths[:_MAX_RENAME_SAMPLE_COUNT]


def _decode_for_comparison(path: FieldPath, before: Any, after: Any) -> tuple[Any, Any]:
    """Decode JSON held in a string: one runtime's "[1, 2]" is another's [1, 2].

    Two strings stay undecoded unless they hold a ranking, a vector or equal containers.
    """
    string_count = isinstance(before, str) + isinstance(after, str)
    if not string_count or path in _VERBATIM_PATHS:
        return before, after
    decoded_before = _decode_string(path, before)
    decoded_after = _decode_string(path, after)
    is_numeric = has_role(path, FieldRole.RANKING) or has_role(path, FieldRole.VECTOR)
    if string_count == 1 or is_numeric or (decoded_before == decoded_after and isinstance(decoded_before, list | dict)):
        return decoded_before, decoded_after
    return before, after


def _decode_string(path: FieldPath, value: Any) -> Any:
    if not isinstance(value, str) or not value:
        return value
    lacks_brackets = has_role(path, FieldRole.VECTOR) and value[0] != "["
    with suppress(StoreParseError):
        return parse_json((f"[{value}]" if lacks_brackets else value).encode(errors="surrogatepass"))
    if get_normalized_key(path) == "tags":
        return [tag.strip() for tag in value.split(",")]
    return value


def _describe_removal(path: FieldPath, before: Any) -> str | None:
    if before in ("node", "edge", path[0]):
        return None  # the record type, which a record in JSON Lines may state
    return VANISHED if before or has_role(path, FieldRole.CATEGORY) else None


def _is_derived_table_value(path: FieldPath, value: Any) -> bool:
    """Return False for a table of anything but numbers, even if its name suggests a derived value."""
    if not has_role(path, FieldRole.DERIVED):
        return False
    members = list(value.values()) if isinstance(value, dict) else value
    return not isinstance(members, list) or is_vector(members)


def _is_timestamp(path: FieldPath, value: Any) -> bool:
    if has_role(path, FieldRole.TIMESTAMP):
        return type(value) is not bool and parse_timestamp(value) is not None
    return has_role(path, FieldRole.TRANSIENT) and is_epoch_time(value)


def _is_equivalent_text(path: FieldPath, before: Any, after: Any) -> bool:
    """Return whether two strings have the same bytes, or `after` is a recomputed vector in base64 or hex."""
    if not (isinstance(before, str) and isinstance(after, str)):
        return False
    if encode_with_surrogates(before) == encode_with_surrogates(after):
        return True
    if not has_role(path, FieldRole.VECTOR) or len(set(after)) <= _MAX_CONSTANT_VECTOR_SYMBOL_COUNT:
        return False
    return not before.startswith(after[:-_BASE64_GROUP_LENGTH])


def _is_finite_vector(vector: list[Any]) -> bool:
    try:
        return bool(sum(map(abs, vector)) < MAX_FINITE_NUMBER)
    except OverflowError:
        return False
