"""Parse a store's JSON or JSON Lines into nodes, edges and tables.

Runtimes differ in their top-level keys and edge keys, so both are recognized by structure.

Invariants:
- Repeated ids are ordinary input.
- A layout that is not fully understood is rejected. To read it as a table, or to skip it, would hide a loss or report
  a false one.
"""

import codecs
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct
from xxhash import xxh3_128

from verify.base.errors import InputError
from verify.base.files import wrap_file_errors
from verify.base.lfs import reject_pointer
from verify.runtime.nodes import NODE_KEYS, Node, get_creation_time, get_field_text, is_node
from verify.store.lenient_json import StoreParseError, parse_json
from verify.store.raw_json import RawContainer, split_container, split_json_lines
from verify.store.records import DecodedRecords, Edge, RecordDecoder, StoreEntry, UnclassifiedRecord

__all__ = ["MAX_SNAPSHOT_BYTES", "Edge", "Store", "StoreParseError", "parse_json", "parse_store", "read_snapshot"]

MAX_SNAPSHOT_BYTES = 1 << 30
MAX_GATED_SNAPSHOT_BYTES = 512 << 20  # the gate may need ten times as much memory, and each running soul several times
_MAX_SECTION_DEPTH = 3  # levels of objects that are searched for nodes and edges
_MAX_SETTING_COUNT = 64  # a container with more members is a table
_MAX_CLOCK_SKEW_SECONDS = 86400
_TUPLE_ENDPOINT_KEYS = ["0", "1"]
_NUMERIC_ENDPOINT_KEYS = ("", "0", "to", "target")  # any other integer that equals an id is a weight or a count
_UNSUPPORTED_FORM = "are in a form that the gate does not know"
_NO_NODES_MESSAGE = "it has no list of nodes, that is, of objects with an `id` and a `content`"


class _LayoutError(StoreParseError):
    """The store's layout is not supported. This says nothing about its syntax."""


class Store(Struct, frozen=True, dict=True):
    nodes: list[Node] = []
    edges: list[Edge] = []
    tables: Node = {}  # tables and other top-level values
    edge_counts_by_section: dict[str, int] = {}

    @cached_property
    def decoder(self) -> RecordDecoder:
        """Return the decoder shared with each store that is parsed with this one as its `reference_store`."""
        return RecordDecoder()

    def get_latest_creation_time(self, now: float) -> float:
        """Return the creation time of the newest node, or 0. Ignore times that are well after `now`."""
        max_time = now + _MAX_CLOCK_SKEW_SECONDS
        return max((time for time in map(get_creation_time, self.nodes) if time and time <= max_time), default=0)


def compute_fast_digest(parts: Iterable[bytes]) -> str:
    """Return a digest that tells a run's many files apart. Reports give SHA-256, which is ten times slower."""
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def read_snapshot(
    file: Path, reference_store: Store | None = None, max_bytes: int = MAX_GATED_SNAPSHOT_BYTES
) -> tuple[bytes, Store]:
    """Return a user's snapshot as the bytes to give to the soul, and as the parsed store."""
    reject_pointer(file)
    with wrap_file_errors(file, "read"):
        if file.stat().st_size > max_bytes:
            raise InputError(f"{file}: a snapshot may have at most {max_bytes >> 20:,} MiB")
        data = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        return data, parse_store(data, reference_store)
    except StoreParseError as error:
        raise InputError(f"{file}: not a snapshot: {error}") from error


def parse_store(data: bytes, reference_store: Store | None = None) -> Store:
    """Parse `data`. Records cached by the decoder of `reference_store` are shared, at almost no cost."""
    return StoreDocument(data, reference_store).store


class StoreSection(Struct, frozen=True):
    """A list of records, or an object of records keyed by id."""

    name: str
    container: RawContainer
    records: DecodedRecords
    is_keyed_by_node_id: bool = False  # each key is a node's id, and its value holds more data of that node
    is_adjacency_map: bool = False  # that data is the node's edges


class ScalarMember(Struct, frozen=True):
    """A scalar outside every section, such as a version or a count."""

    container: RawContainer
    key: str
    value: Any


class StoreDocument:
    """A parsed store, with the location of each of its parts in the bytes."""

    def __init__(self, data: bytes, reference_store: Store | None = None) -> None:
        self._decoder = reference_store.decoder if reference_store else RecordDecoder()
        self.sections: list[StoreSection] = []
        self.scalar_members: list[ScalarMember] = []
        self._nodes: list[Node] = []
        self._tables: Node = {}
        self._adjacency_edges: list[Edge] = []
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            self.root_container = _split_root(data)
            self.store = self._build_store()
        except StoreParseError as error:
            if not (error.is_truncated or isinstance(error, _LayoutError) or split_json_lines(data)):
                parse_json(data)  # raises the syntax error with its line and column in the whole file
            raise
        self.store.__dict__["decoder"] = self._decoder

    @cached_property
    def _node_ids(self) -> set[str]:
        return {node["id"] for node in self._nodes}

    def _build_store(self) -> Store:
        self._collect_node_sections(self.root_container, "", _MAX_SECTION_DEPTH)
        self._nodes = _concatenate_lists([section.records.nodes for section in self.sections])
        node_sections = [section for section in self.sections if not section.container.is_json_lines]
        other_lines = self._collect_tables(self.root_container, "", _MAX_SECTION_DEPTH)
        self._tables |= _group_lines_into_tables(other_lines or [])
        edges = _concatenate_lists([*(section.records.edges for section in self.sections), self._adjacency_edges])
        self._validate_nodes(node_sections)
        self._validate_edges(edges)
        edge_counts = {
            section.name: len(section.records.edges) for section in self.sections if not section.is_keyed_by_node_id
        }
        return Store(self._nodes, edges, self._tables, edge_counts)

    def _validate_nodes(self, node_sections: list[StoreSection]) -> None:
        is_recognized = any(node["id"] for node in self._nodes) if self._nodes else self._is_empty_store(node_sections)
        if not is_recognized:
            raise _LayoutError(_NO_NODES_MESSAGE)
        for section in node_sections:
            if sum(bool(record.value) for record in section.records.unclassified) > len(section.records.nodes):
                raise _LayoutError(f"most of its `{section.name or 'nodes'}` {_UNSUPPORTED_FORM}")

    def _is_empty_store(self, node_sections: list[StoreSection]) -> bool:
        """Return whether a store with no recognized node cannot hold nodes in an unsupported form either."""
        if node_sections:
            return not any(section.records.unclassified for section in node_sections)
        tables = [value for value in self._tables.values() if isinstance(value, list | dict)]
        if not all(map(_is_layer_table, tables)):
            return False
        return self.root_container.is_json_lines or not self._tables or not all(tables)

    def _validate_edges(self, edges: list[Edge]) -> None:
        if not edges:
            for name, table in self._tables.items():
                if is_edge_section_name(name) and _has_nonempty_member(table):
                    raise _LayoutError(f"its `{name}` {_UNSUPPORTED_FORM}")
            return
        has_numeric_sources = all(edge.source.isdecimal() for edge in edges)
        if has_numeric_sources and self._nodes and not any(map(str.isdecimal, self._node_ids)):
            raise _LayoutError(f"its edges {_UNSUPPORTED_FORM}: they name nodes by their position")

    def _collect_node_sections(self, container: RawContainer, name: str, depth: int) -> None:
        is_named_nodes = name.rpartition(".")[2] == "nodes"
        if container.keys is None:
            is_root_list = not name and not container.is_json_lines
            self._collect_node_list(container, name, is_named_nodes or is_root_list)
        elif _is_node_map(container, is_named_nodes):
            container.preserve_duplicate_keys()
            self.sections.append(StoreSection(name, container, self._decoder.decode_records(container, True)))
        elif depth and (not name or len(container.keys) <= _MAX_SETTING_COUNT):
            for index, key in enumerate(container.keys):
                if child := container.get_child(index):
                    self._collect_node_sections(child, _join_name(name, key), depth - 1)

    def _collect_node_list(self, container: RawContainer, name: str, all_nodes: bool) -> None:
        records = self._decoder.decode_records(container, all_nodes)
        if records.nodes and records.unclassified and not all_nodes and not container.is_json_lines:
            records = self._decoder.decode_records(container, True)
        if all_nodes or records.nodes:
            self.sections.append(StoreSection(name, container, records))

    def _collect_tables(self, container: RawContainer, name: str, depth: int) -> Any:
        """Return what `container` holds besides nodes and edges, or None.

        The members of the root, and of an object that encloses a node section, become top-level tables instead.
        """
        if not container.is_json_lines and any(section.container is container for section in self.sections):
            return None
        if container.keys is None:
            return self._collect_table(container, name, is_keyed_by_node_id=False)
        if self._encloses_nodes(name):
            members = self._collect_members(container, name, depth)
            self._tables |= {_join_name(name, key): value for key, value in members.items()}
            return None
        is_keyed_by_node_id = not self._node_ids.isdisjoint(container.keys)
        if depth and not is_keyed_by_node_id and _is_settings_object(container):
            return self._collect_members(container, name, depth)
        return self._collect_table(container, name, is_keyed_by_node_id)

    def _encloses_nodes(self, name: str) -> bool:
        return not name or any(section.name.startswith(f"{name}.") for section in self.sections)

    def _collect_members(self, container: RawContainer, name: str, depth: int) -> Node:
        members = {}
        for index, key in enumerate(container.keys or ()):
            if child := container.get_child(index):
                value = self._collect_tables(child, _join_name(name, key), depth - 1)
            else:
                value = parse_json(bytes(container.values[index]))
                self.scalar_members.append(ScalarMember(container, key, value))
            if value is not None:
                members[key] = value
        return members

    def _collect_table(self, container: RawContainer, name: str, is_keyed_by_node_id: bool) -> Any:
        """Add `container` as a section. Return its rows, or None if it holds only edges."""
        # A file of JSON Lines is already a section if it holds nodes.
        self.sections = [section for section in self.sections if section.container is not container]
        adjacency_edges: list[Edge] = []
        if is_keyed_by_node_id:
            container.preserve_duplicate_keys()
            records = self._decoder.decode_records(container, False)
            for entry in records.unclassified:
                adjacency_edges += iter_adjacency_edges(entry, self._node_ids)
        else:
            records = self._infer_edges(self._decoder.decode_records(container, False), is_edge_section_name(name))
        self.sections.append(StoreSection(name, container, records, is_keyed_by_node_id, bool(adjacency_edges)))
        self._adjacency_edges += adjacency_edges
        if adjacency_edges or (records.edges and not records.unclassified):
            return None
        return _get_table_rows(container, records)

    def _infer_edges(self, records: DecodedRecords, is_named_edges: bool) -> DecodedRecords:
        """Decode edges with unknown keys. The first record that refers to two nodes shows the keys."""
        candidates = (self._find_endpoint_keys(record.value, is_named_edges) for record in records.unclassified)
        endpoint_keys = next(filter(None, candidates), None)
        if not endpoint_keys:
            return records

        def decode_entry(entry: StoreEntry) -> StoreEntry:
            fields = _convert_to_fields(entry.value) if isinstance(entry, UnclassifiedRecord) else {}
            if all(key in fields for key in endpoint_keys):
                return self._decoder.decode_edge(fields, *endpoint_keys)
            return entry

        return DecodedRecords.from_entries(list(map(decode_entry, records.entries)))

    def _find_endpoint_keys(self, value: Any, is_named_edges: bool) -> list[str] | None:
        fields = _convert_to_fields(value)
        keys = self._list_reference_keys(fields)
        if is_named_edges and keys in (["0"], ["1"]) and type(fields["0"]) is type(fields.get("1")):
            return _TUPLE_ENDPOINT_KEYS  # the other endpoint is missing from the store
        if len(keys) == 2 and (is_named_edges or isinstance(value, dict) or keys == _TUPLE_ENDPOINT_KEYS):
            return keys
        return None

    def _list_reference_keys(self, fields: Node) -> list[str]:
        return [key for key, value in fields.items() if key != "id" and type(value) is str and value in self._node_ids]


def iter_adjacency_edges(entry: UnclassifiedRecord, node_ids: Collection[str]) -> Iterator[Edge]:
    """Yield the edges of one entry of an adjacency map: ids, pairs or objects that hold an id, or a map keyed by id."""
    items = entry.value
    if isinstance(items, dict):
        items = [[target, attributes] for target, attributes in items.items()]
    if not isinstance(items, list) or not items or type(items[0]) is float:
        return
    for item in items:
        if edge := _decode_adjacency_edge(entry.key, _convert_adjacency_item(item), node_ids):
            yield edge


def _convert_adjacency_item(item: Any) -> Node:
    """Return the fields of `item`. A bare id, or the first value of a pair, gets the empty key."""
    if not (isinstance(item, list) and len(item) == 2):
        return _convert_to_fields(item) or {"": item}
    target, attributes = item
    if isinstance(attributes, dict):
        return {"": target, **attributes}
    return {"": target, "relation" if type(attributes) is str else "weight": attributes}


def _decode_adjacency_edge(source: str | None, fields: Node, node_ids: Collection[str]) -> Edge | None:
    endpoint_keys = [key for key in fields if _may_be_endpoint(key, fields[key]) and str(fields[key]) in node_ids]
    if not endpoint_keys:
        return None
    target_key = next((key for key in endpoint_keys if str(fields[key]) != source), endpoint_keys[0])
    attributes = {key: value for key, value in fields.items() if key not in (*endpoint_keys, "id")}
    return Edge(source or "", str(fields[target_key]), attributes)


def _may_be_endpoint(key: str, value: Any) -> bool:
    return type(value) is str or (type(value) is int and key in _NUMERIC_ENDPOINT_KEYS)


def is_edge_section_name(name: str) -> bool:
    return name.rpartition(".")[2] in ("edges", "links")


def _split_root(data: bytes) -> RawContainer:
    try:
        root = split_container(data)
    except StoreParseError:
        root = split_json_lines(data)
        if not root:
            raise
    if not root:
        parse_json(data)
        raise _LayoutError(_NO_NODES_MESSAGE)
    is_single_line = root.keys and "nodes" not in root.keys and is_node(dict.fromkeys(root.keys))
    return RawContainer(data, [data.strip()], is_json_lines=True) if is_single_line else root


def _join_name(parent_name: str, key: str) -> str:
    return f"{parent_name}.{key}" if parent_name else key


def _has_only_objects(container: RawContainer) -> bool:
    return all(memoryview(value)[0] == ord("{") for value in container.values)


def _is_node_map(container: RawContainer, is_named_nodes: bool) -> bool:
    if "nodes" in (container.keys or ()) or not _has_only_objects(container):
        return False
    sample = map(container.get_child, range(min(len(container.values), _MAX_SETTING_COUNT)))
    return is_named_nodes or any(member and not NODE_KEYS.isdisjoint(member.keys or ()) for member in sample)


def _is_settings_object(container: RawContainer) -> bool:
    """Return False for a table, whose members are many or are all records."""
    return len(container.values) <= _MAX_SETTING_COUNT and not _has_only_objects(container)


def _is_layer_table(table: list[Any] | Node) -> bool:
    """Return whether `table` is empty or holds only flat records with a name, as a table of layers does."""
    if not table:
        return True
    rows = table if isinstance(table, list) else [table]
    return all(
        isinstance(row, dict) and "name" in row and not any(map(_convert_to_fields, row.values())) for row in rows
    )


def _has_nonempty_member(table: Any) -> bool:
    if isinstance(table, dict):
        return any(table.values())
    return isinstance(table, list) and any(table)


def _get_table_rows(container: RawContainer, records: DecodedRecords) -> Any:
    if container.keys is None:
        return [record.value for record in records.unclassified]
    return {record.key: record.value for record in records.unclassified}


def _group_lines_into_tables(lines: list[Node]) -> Node:
    """Treat a line with a unique set of keys, such as a header, as top-level values. The others are rows of tables."""
    top_level_values: Node = {}
    tables: dict[str, list[Node]] = {}
    key_set_counts = Counter(map(frozenset, lines))
    for line in lines:
        if key_set_counts[frozenset(line)] > 1 or any(key in ("id", "name") or key.endswith("_id") for key in line):
            tables.setdefault(get_field_text(line, "type") or get_field_text(line, "kind") or "lines", []).append(line)
        else:
            top_level_values |= {key: value for key, value in line.items() if key not in ("type", "kind")}
    return top_level_values | tables


def _convert_to_fields(value: Any) -> Node:
    if isinstance(value, list) and len(value) <= _MAX_SETTING_COUNT:
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _concatenate_lists(lists: list[list[Any]]) -> list[Any]:
    """Return the only non-empty list without copying it, so that stores keep sharing it."""
    nonempty_lists = [items for items in lists if items]
    if len(nonempty_lists) == 1:
        return nonempty_lists[0]
    return [item for items in nonempty_lists for item in items]
