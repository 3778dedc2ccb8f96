"""Find what one store lost against another.

A loss is a node that is missing or marked as deleted, a removed field, a changed text or category, a numeric anomaly,
an edge that is missing while both its endpoints remain, or a part of a table. Numbers may drift, a field may be
renamed, and anything may be added.

Invariants:
- Stores that share a decoder share their unchanged records as the same objects, and those are never compared. So the
  cost follows the size of the change, not of the store.
- Ids may repeat. A node is kept if any node with its id still has all of its values.
- `FieldChange.name` and `Change.detail` hold no value and no key that may be private.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import compress, count
from operator import attrgetter, is_not
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.runtime.nodes import (
    ADJACENCY_KEYS,
    TOMBSTONE_KEYS,
    FieldRole,
    Node,
    filter_nodes_by_id,
    find_tombstone_key,
    get_creation_time,
    get_field_text,
    iter_node_ids,
)
from verify.store.field_diff import (
    LIST_ITEM_KEY,
    NODE_ID_KEY,
    NUMERIC_CHANGE,
    TIME_CHANGE,
    FieldDifference,
    FieldPath,
    RecordDiffer,
    get_normalized_key,
    has_role,
    is_volatile,
)
from verify.store.numeric_anomalies import (
    TIME_SHIFTED,
    NumericAnomalies,
    NumericChange,
    ScalarAnomalyDetector,
    find_shifted_times,
)
from verify.store.records import UnclassifiedRecord
from verify.store.snapshot import Edge, Store, iter_adjacency_edges
from verify.store.vector_anomalies import find_vector_anomalies

_NO_NODE: Node = {"id": ""}
_MAX_CANDIDATE_COUNT = 50  # versions of one id that are compared in full

type _NodeValues = list[tuple[Node, Any]]


class FieldChange(Struct, frozen=True):
    name: str
    description: str  # such as "changed" or "vanished"
    before: Any = None
    after: Any = None
    path: FieldPath = ()  # all keys that lead to the value; the inner ones may be private, so `name` omits them

    def __str__(self) -> str:
        return f"{self.name} {self.description}"


class Change(Struct, frozen=True):
    kind: Literal["deleted", "changed", "edge", "table"]
    node: Node  # the earlier version; for an edge, its source node; for a table, only an empty id
    fields: tuple[FieldChange, ...] = ()  # empty for a missing node or edge; for a table, the top-level keys
    edge: Edge | None = None  # the earlier version
    after: Node | None = None  # the later version of the node or of the edge's fields, if there is one

    @property
    def detail(self) -> str:
        """Return the names and descriptions of the changed fields, without their values."""
        fields = ", ".join(map(str, self.fields))
        return f"edge to {self.edge.target}: {fields or 'lost'}" if self.edge else fields


def compare_stores(
    before: Store, after: Store, volatile_fields: Collection[str] = (), exact: bool = False, elapsed_seconds: float = 0
) -> list[Change]:
    """Return the losses of `after` against `before`.

    `exact` says that no soul code ran between the two, so no number may change. Otherwise, numbers may have decayed
    for `elapsed_seconds`.
    """
    return _StoreComparison(before, after, tuple(volatile_fields), exact, abs(elapsed_seconds)).find_changes()


def find_unshared_records[T](before: list[T], after: list[T]) -> list[T]:
    """Return the records of `before` that `after` does not hold as the same object. Two dumps of a store have few."""
    # The common prefix and suffix are found by loops that run in C.
    min_length = min(len(before), len(after))
    prefix_length = next(compress(count(), map(is_not, before, after, strict=False)), min_length)
    suffix_length = next(compress(count(), map(is_not, reversed(before), reversed(after), strict=False)), min_length)
    suffix_length = min(suffix_length, min_length - prefix_length)
    if prefix_length + suffix_length >= len(before):
        return []
    shared_identities = set(map(id, after[prefix_length : len(after) - suffix_length]))
    return [
        record for record in before[prefix_length : len(before) - suffix_length] if id(record) not in shared_identities
    ]


def find_written_nodes(before: Store, after: Store) -> list[Node]:
    """Return the nodes of `after` that are new or differ in any value."""
    candidates = find_unshared_records(after.nodes, before.nodes)
    earlier_nodes = {node["id"]: node for node in filter_nodes_by_id(before.nodes, set(iter_node_ids(candidates)))}
    return [node for node in candidates if node != earlier_nodes.get(node["id"])]


class _VersionPair(Struct, frozen=True):
    """Two versions of a node, of an edge's fields or of the tables."""

    change: Change  # to be reported, with its fields, if any field is lost
    before: Node
    after: Node


class _Column(Struct, frozen=True):
    """One field across all records, whose provisional changes are evaluated together."""

    path: FieldPath
    is_timestamp: bool
    is_vector: bool


type _ColumnChanges = dict[NumericChange, tuple[_VersionPair, FieldPath]]


class _StoreComparison:
    def __init__(
        self, before: Store, after: Store, volatile_fields: tuple[str, ...], is_exact: bool, elapsed_seconds: float
    ) -> None:
        self._before = before
        self._after = after
        self._elapsed_seconds = elapsed_seconds
        self._unshared_nodes = find_unshared_records(before.nodes, after.nodes)
        unshared_ids = set(iter_node_ids(self._unshared_nodes))
        later_nodes = filter_nodes_by_id(after.nodes, unshared_ids)
        self._later_nodes = dict(zip(iter_node_ids(later_nodes), later_nodes, strict=True))
        self._later_duplicates: dict[str, list[Node]] = defaultdict(list)  # all but the last node of each id
        if len(later_nodes) > len(self._later_nodes):
            for node in later_nodes:
                if self._later_nodes[node["id"]] is not node:
                    self._later_duplicates[node["id"]].append(node)
        self._deleted_ids = unshared_ids - self._later_nodes.keys()
        self._differ = RecordDiffer(volatile_fields, is_exact, self._deleted_ids)

    @cached_property
    def _earlier_nodes(self) -> dict[str, Node]:
        """Map each id to its first node in the earlier store."""
        nodes = self._before.nodes[::-1]
        return dict(zip(iter_node_ids(nodes), nodes, strict=True))

    @cached_property
    def _earlier_id_counts(self) -> Counter[str]:
        return Counter(iter_node_ids(self._before.nodes))

    @cached_property
    def _newest_creation_time(self) -> float:
        """Return the 99th percentile, since the very latest times may be invalid."""
        times = sorted(filter(None, map(get_creation_time, self._before.nodes)))
        return times[-1 - len(times) // 100] if times else 0

    def find_changes(self) -> list[Change]:
        return [
            *self._find_node_changes(),
            *self._find_nodes_listed_as_deleted(),
            *self._find_edge_changes(),
            *self._find_table_changes(),
        ]

    def _find_node_changes(self) -> Iterator[Change]:
        candidates = list(filter(None, map(self._match_node, self._unshared_nodes)))
        for change in self._resolve_pairs(candidates, self._differ):
            node_id = change.node["id"]
            later_count = 1 + len(self._later_duplicates.get(node_id, ()))
            if change.kind == "changed" and self._earlier_id_counts[node_id] > later_count:
                yield Change("deleted", change.node)  # one of several nodes with this id is missing
            else:
                yield change

    def _match_node(self, node: Node) -> Change | _VersionPair | None:
        """Return the node's deletion, its two versions if they differ, or None."""
        later_node = self._later_nodes.get(node["id"])
        if later_node is None:
            return Change("deleted", node)
        if node["id"] in self._later_duplicates:
            later_node = self._find_closest_version(node, [*self._later_duplicates[node["id"]], later_node])
        key = find_tombstone_key(later_node)
        if key and not find_tombstone_key(node) and not self._is_volatile(key):
            field = FieldChange(key, "marks it as deleted", node.get(key), later_node[key], (key,))
            return Change("deleted", node, (field,), after=later_node)
        if node.items() <= later_node.items():
            return None
        return _VersionPair(Change("changed", node), node, later_node)

    def _find_nodes_listed_as_deleted(self) -> Iterator[Change]:
        """Yield the nodes that the store keeps, but that a table newly lists as deleted."""
        if self._before.tables == self._after.tables:
            return
        already_listed = dict(_iter_tombstone_rows(self._before.tables))
        for node_id, table_name in dict(_iter_tombstone_rows(self._after.tables)).items():
            if node_id in already_listed or node_id in self._deleted_ids or self._is_volatile(table_name):
                continue
            if node_id in self._earlier_nodes:
                yield Change("deleted", self._earlier_nodes[node_id], (FieldChange(table_name, "lists it as deleted"),))

    def _find_edge_changes(self) -> Iterator[Change]:
        if self._before.edges is self._after.edges:
            return
        unshared_edges = find_unshared_records(self._before.edges, self._after.edges)
        if not unshared_edges:
            return
        later_edges = self._group_later_edges({edge.source for edge in unshared_edges})
        candidates: list[Change | _VersionPair] = []
        for edge, versions in _iter_edge_versions(unshared_edges, later_edges):
            if edge.fields in versions or not (self._is_surviving(edge.source) and self._is_surviving(edge.target)):
                continue
            change = Change("edge", self._earlier_nodes[edge.source], edge=edge)
            if versions:
                candidates.append(_VersionPair(change, edge.fields, self._find_closest_version(edge.fields, versions)))
            else:
                candidates.append(change)
        yield from self._resolve_pairs(candidates, self._differ)

    def _group_later_edges(self, source_ids: set[str]) -> dict[str, list[Edge]]:
        edges = self._after.edges
        edges_by_source: dict[str, list[Edge]] = defaultdict(list)
        for edge in compress(edges, map(source_ids.__contains__, map(attrgetter("source"), edges))):
            edges_by_source[edge.source].append(edge)
        # A runtime may have moved each node's edges into the node.
        for node in filter_nodes_by_id(self._after.nodes, source_ids):
            for key in node.keys() & ADJACENCY_KEYS:
                entry = UnclassifiedRecord(node["id"], node[key])
                edges_by_source[node["id"]] += iter_adjacency_edges(entry, self._earlier_nodes)
        return edges_by_source

    def _find_table_changes(self) -> Iterator[Change]:
        if self._before.tables == self._after.tables:
            return
        differ = replace(self._differ, is_table_diff=True, nodes_by_id=self._earlier_nodes)
        tables = {name: table for name, table in self._before.tables.items() if name not in TOMBSTONE_KEYS}
        yield from self._resolve_pairs([_VersionPair(Change("table", _NO_NODE), tables, self._after.tables)], differ)

    def _is_surviving(self, node_id: str) -> bool:
        is_marked = find_tombstone_key(self._later_nodes.get(node_id, {})) and node_id not in self._later_duplicates
        return node_id not in self._deleted_ids and not is_marked and node_id in self._earlier_nodes

    def _is_volatile(self, key: str) -> bool:
        return is_volatile((key,), self._differ.volatile_fields)

    def _find_closest_version(self, record: Node, versions: list[Node]) -> Node:
        def count_differences(version: Node) -> tuple[int, int]:
            counts = Counter(difference.description for difference in self._differ.diff_pairs([(record, version)])[0])
            total_count = counts.total() - counts[TIME_CHANGE]
            return total_count - counts[NUMERIC_CHANGE], total_count

        if len(versions) == 1:
            return versions[0]
        if record in versions:
            return record
        candidates = [version for version in versions if version.get("content") == record.get("content")] or versions
        return min(candidates[:_MAX_CANDIDATE_COUNT], key=count_differences)

    def _resolve_pairs(self, candidates: Sequence[Change | _VersionPair], differ: RecordDiffer) -> Iterator[Change]:
        """Yield each change as it is, and a change for each pair that lost a field, in the order of `candidates`."""
        pairs = [candidate for candidate in candidates if isinstance(candidate, _VersionPair)]
        lost_fields = self._find_lost_fields(pairs, differ)
        for candidate in candidates:
            if isinstance(candidate, Change):
                yield candidate
            elif fields := lost_fields.get(id(candidate)):
                yield replace(candidate.change, fields=tuple(fields), after=candidate.after)

    def _find_lost_fields(self, pairs: list[_VersionPair], differ: RecordDiffer) -> dict[int, list[FieldChange]]:
        """Map the identity of each pair to its lost fields."""
        lost_fields, columns = _partition_differences(pairs, differ)
        for column, unresolved in columns.items():
            for description, changes in self._find_anomalies(pairs[0].change.kind, column, list(unresolved)):
                for change in changes:
                    if change in unresolved:
                        pair, path = unresolved.pop(change)
                        difference = FieldDifference(path, description, change.before, change.after)
                        lost_fields[id(pair)].append(_build_field_change(difference))
        return lost_fields

    def _find_anomalies(self, kind: str, column: _Column, changes: list[NumericChange]) -> NumericAnomalies:
        if column.is_timestamp:
            return iter([(TIME_SHIFTED, find_shifted_times(changes))])
        load_values = partial(self._load_earlier_values, kind, column.path)
        if column.is_vector:
            return find_vector_anomalies(changes, load_values, self._differ.is_exact)
        key = get_normalized_key(column.path)
        detector = ScalarAnomalyDetector(
            key, changes, load_values, lambda: self._newest_creation_time, self._elapsed_seconds
        )
        return detector.find_anomalies()

    def _load_earlier_values(self, kind: str, path: FieldPath) -> _NodeValues:
        """Return each value at `path` in the earlier store, with the node that it belongs to."""
        values: _NodeValues
        if kind == "table":
            values = [(_NO_NODE, self._before.tables)]
        elif kind == "edge":
            values = [(_NO_NODE, edge.fields) for edge in self._before.edges]
        else:
            values = [(node, node) for node in self._before.nodes]
        for key in filter(None, path):
            values = list(self._iter_children(values, key))
        return values

    def _iter_children(self, values: _NodeValues, key: str) -> Iterator[tuple[Node, Any]]:
        for node, value in values:
            if key == LIST_ITEM_KEY:
                if isinstance(value, list):
                    yield from ((node, row) for row in value)
            elif not isinstance(value, dict):
                continue
            elif key == NODE_ID_KEY:
                yield from ((self._earlier_nodes.get(node_id, _NO_NODE), child) for node_id, child in value.items())
            elif key in value:
                yield node, value[key]


def _partition_differences(
    pairs: list[_VersionPair], differ: RecordDiffer
) -> tuple[dict[int, list[FieldChange]], dict[_Column, _ColumnChanges]]:
    """Return the definite losses by the identity of their pair, and the provisional changes by column."""
    lost_fields: dict[int, list[FieldChange]] = defaultdict(list)
    columns: dict[_Column, _ColumnChanges] = defaultdict(dict)
    differences_by_pair = differ.diff_pairs([(pair.before, pair.after) for pair in pairs])
    for pair, differences in zip(pairs, differences_by_pair, strict=True):
        has_numeric_change = any(difference.description == NUMERIC_CHANGE for difference in differences)
        has_timestamp_change = has_numeric_change and _has_timestamp_change(pair)
        for difference in differences:
            path = difference.path
            if difference.description not in (NUMERIC_CHANGE, TIME_CHANGE):
                lost_fields[id(pair)].append(_build_field_change(difference))
                continue
            node = next((differ.nodes_by_id[key] for key in path if key in differ.nodes_by_id), pair.change.node)
            column = _Column(
                differ.generalize_path(path), difference.description == TIME_CHANGE, isinstance(difference.before, list)
            )
            columns[column][NumericChange(node, difference.before, difference.after, has_timestamp_change)] = pair, path
    return lost_fields, columns


def _iter_edge_versions(edges: list[Edge], later_edges: dict[str, list[Edge]]) -> Iterator[tuple[Edge, list[Node]]]:
    """Yield each edge with the fields of the later edges between its endpoints."""
    # One source is indexed at a time, to save memory.
    source = None
    fields_by_target: dict[str, list[Node]] = {}
    for edge in sorted(edges, key=attrgetter("source")):
        if edge.source != source:
            source = edge.source
            fields_by_target = defaultdict(list)
            for later_edge in later_edges.get(source, ()):
                fields_by_target[later_edge.target].append(later_edge.fields)
        yield edge, fields_by_target.get(edge.target, [])


def _has_timestamp_change(pair: _VersionPair) -> bool:
    return any(
        pair.before.get(key) != value and has_role((key,), FieldRole.TIMESTAMP) for key, value in pair.after.items()
    )


def _build_field_change(difference: FieldDifference) -> FieldChange:
    """Name the innermost key only if it cannot be private: a table's column, a ranking or a vector."""
    path = difference.path
    is_public = path[1:-1] == (LIST_ITEM_KEY,) or has_role(path, FieldRole.RANKING) or has_role(path, FieldRole.VECTOR)
    name = f"{path[0]}.{path[-1]}" if is_public and len(path) > 1 and path[-1].isidentifier() else path[0]
    return FieldChange(name, difference.description, difference.before, difference.after, path)


def _iter_tombstone_rows(tables: Node) -> Iterator[tuple[str, str]]:
    """Yield each id that a table lists as deleted, with the table's name."""
    for name, table in tables.items():
        if not isinstance(table, list | dict):
            continue
        for row in table:
            record = row if isinstance(row, dict) else {"id": row}
            if name in TOMBSTONE_KEYS or find_tombstone_key(record):
                yield get_field_text(record, "id"), name
