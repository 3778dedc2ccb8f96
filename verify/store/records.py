"""Decode each record of a store only once, so that a later dump shares all unchanged records with an earlier one.

Invariants:
- Decoded records are shared between stores, so nothing may mutate them.
- Records are cached in chunks whose boundaries depend on the records' own hashes. Adding or removing a record
  invalidates only its own chunk.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from verify.runtime.nodes import EDGE_ENDPOINT_KEYS, Node, get_field_text, is_node, normalize_node_keys
from verify.store.lenient_json import MAX_NESTING_DEPTH, parse_json, validate_nesting_depth
from verify.store.raw_json import RawContainer, RawJson
from verify.store.tolerances import is_vector

MAX_WRAPPER_KEY_COUNT = 2  # as in {"kind": "node", "data": {...}}
# Mean chunk lengths. Short chunks save decoding time, and long ones save memory.
_SHORT_CHUNK_LENGTH = 4
_LONG_CHUNK_LENGTH = 16
_MAX_SHORT_CHUNK_RECORD_COUNT = 4000
_VECTOR_SAMPLE_LENGTH = 32
_WARM_UP_INSTANCE_COUNT = 32  # until a class has had this many instances, CPython reserves space for more keys
_MAX_TEMPLATE_COUNT = 64
_INTERNED_LENGTH_LIMIT = 40  # longer strings are seldom repeated
_UNIQUE_TEXT_KEYS = ("id", "content", "label")


class Edge(Struct, frozen=True, gc=False):
    source: str
    target: str
    fields: Node


class UnclassifiedRecord(Struct, frozen=True):
    """A record that is neither a node nor an edge, classified without its context."""

    key: str | None
    value: Any


type StoreEntry = Node | Edge | UnclassifiedRecord


class DecodedRecords(Struct, frozen=True):
    entries: list[StoreEntry]
    nodes: list[Node]
    edges: list[Edge]
    unclassified: list[UnclassifiedRecord]

    @classmethod
    def from_entries(cls, entries: list[StoreEntry]) -> DecodedRecords:
        entry_types = set(map(type, entries))

        def select_entries(entry_type: type) -> list[Any]:
            if entry_types == {entry_type}:
                return entries  # shared, not copied
            if entry_type not in entry_types:
                return []
            return [entry for entry in entries if type(entry) is entry_type]

        return cls(entries, select_entries(dict), select_entries(Edge), select_entries(UnclassifiedRecord))


class RecordDecoder:
    """Decodes records, and caches them by the hash of their bytes."""

    def __init__(self) -> None:
        self._container_cache: dict[bytes, DecodedRecords] = {}
        self._chunk_cache: dict[int, tuple[StoreEntry, ...]] = {}
        self._latest_nodes: dict[str, Node] = {}
        self._node_templates: dict[tuple[str, ...], Node] = {}
        self._interned_strings: dict[str, str] = {}
        self._latest_edge_entries: list[StoreEntry] = []  # of the latest container that held an edge
        self._interned_edge_fields: dict[int, Node] = {}

    def decode_records(self, container: RawContainer, all_nodes: bool) -> DecodedRecords:
        """Decode the members of `container`. With `all_nodes`, every object in it is a node, whatever its keys."""
        if all_nodes:
            return self._decode_container(container, all_nodes)
        # Edges and tables are often unchanged as a whole.
        digest = xxh3_128_digest(container.raw_json)
        if digest not in self._container_cache:
            self._container_cache[digest] = self._decode_container(container, all_nodes)
        return self._container_cache[digest]

    def _decode_container(self, container: RawContainer, all_nodes: bool) -> DecodedRecords:
        values = container.values
        keys = container.keys
        hashes = _hash_members(container)
        chunk_length = _LONG_CHUNK_LENGTH if len(values) > _MAX_SHORT_CHUNK_RECORD_COUNT else _SHORT_CHUNK_LENGTH
        chunk_ends = [index for index, member_hash in enumerate(hashes, 1) if not member_hash % chunk_length]
        entries: list[StoreEntry] = []
        for start, end in pairwise((0, *chunk_ends, len(values))):
            chunk_hash = hash((all_nodes, hashes[start:end].tobytes()))
            if chunk_hash not in self._chunk_cache:
                chunk = self._decode_chunk(keys[start:end] if keys else None, values[start:end], all_nodes)
                # Edges that were only serialized differently stay shared.
                earlier_chunk = self._latest_edge_entries[start:end]
                self._chunk_cache[chunk_hash] = tuple(earlier_chunk if earlier_chunk == chunk else chunk)
            entries += self._chunk_cache[chunk_hash]
        records = DecodedRecords.from_entries(entries)
        if records.edges:
            self._latest_edge_entries = entries
        return records

    def _decode_chunk(self, keys: list[str] | None, texts: list[RawJson], all_nodes: bool) -> list[StoreEntry]:
        data = b"[%b]" % b",".join(texts)
        values = parse_json(data)
        if data.count(b"[") + data.count(b"{") > MAX_NESTING_DEPTH:
            validate_nesting_depth(values)
        member_keys: Sequence[str | None] = keys or [None] * len(values)
        return [self._classify_record(key, value, all_nodes) for key, value in zip(member_keys, values, strict=True)]

    def _classify_record(self, key: str | None, value: Any, all_nodes: bool) -> StoreEntry:
        if type(value) is not dict:
            return UnclassifiedRecord(key, value)
        if key is not None:
            return self._classify_keyed_record(key, value, all_nodes)
        if is_node(value):
            return self._intern_node(value)
        if edge := self._find_edge(value):
            return edge
        return self._intern_node(value) if all_nodes else self._unwrap_record(value)

    def _classify_keyed_record(self, key: str, record: Node, all_nodes: bool) -> StoreEntry:
        if is_node(record) and "id" in record:
            return self._intern_node(record)
        if all_nodes:
            return self._intern_node({"id": key, **record})
        return self._find_edge(record) or UnclassifiedRecord(key, record)

    def _find_edge(self, record: Node) -> Edge | None:
        for source_key, target_key in EDGE_ENDPOINT_KEYS:
            if source_key in record and target_key in record:
                return self.decode_edge(record, source_key, target_key)
        return None

    def _unwrap_record(self, wrapper: Node) -> StoreEntry:
        """Return the node or edge in a line such as {"kind": "node", "data": {...}}."""
        objects = [member for member in wrapper.values() if type(member) is dict]
        if len(objects) == 1 and len(wrapper) <= MAX_WRAPPER_KEY_COUNT:
            entry = self._classify_record(None, objects[0], False)
            if not isinstance(entry, UnclassifiedRecord):
                return entry
        return UnclassifiedRecord(None, wrapper)

    def _intern_node(self, node: Node) -> Node:
        """Return a compact, normalized copy of `node`, or its previous version if that is equal."""
        node = normalize_node_keys(node)
        previous = self._latest_nodes.get(node["id"], {})
        if previous == node:
            return previous
        self._intern_values(node, previous)
        keys = tuple(node)
        if keys not in self._node_templates and len(self._node_templates) < _MAX_TEMPLATE_COUNT:
            self._node_templates[keys] = _create_key_sharing_dict(keys)
        compact_node = self._node_templates.get(keys, {}).copy()
        compact_node.update(node)
        self._latest_nodes[node["id"]] = compact_node
        return compact_node

    def _intern_values(self, node: Node, previous: Node) -> None:
        for key, value in node.items():
            if key in previous and previous[key] == value:
                node[key] = previous[key]
            elif type(value) is str and len(value) < _INTERNED_LENGTH_LIMIT and key not in _UNIQUE_TEXT_KEYS:
                node[key] = self._interned_strings.setdefault(value, value)
            elif type(value) is list:
                node[key] = _intern_components(value)

    def decode_edge(self, record: Node, source_key: str, target_key: str) -> Edge:
        fields = {key: value for key, value in record.items() if key not in (source_key, target_key, "id")}
        try:
            interned_fields = self._interned_edge_fields.setdefault(hash(tuple(fields.items())), fields)
        except TypeError:  # a value is not hashable
            interned_fields = fields
        source = self._intern_id(get_field_text(record, source_key))
        target = self._intern_id(get_field_text(record, target_key))
        return Edge(source, target, interned_fields if interned_fields == fields else fields)

    def _intern_id(self, node_id: str) -> str:
        node = self._latest_nodes.get(node_id)
        return node["id"] if node else node_id


def _hash_members(container: RawContainer) -> array[int]:
    value_hashes = map(xxh3_64_intdigest, container.values)
    if container.keys:
        return array("q", map(hash, zip(container.keys, value_hashes, strict=True)))
    return array("Q", value_hashes)


def _intern_components(values: list[Any]) -> list[Any]:
    """Share the equal components of a sparse or quantized vector. Return any other list as it is."""
    sample = values[:_VECTOR_SAMPLE_LENGTH]
    if not (is_vector(sample) and len(set(sample)) * 2 < len(sample) and is_vector(values)):
        return values
    components: dict[float, float] = {}
    return list(map(components.setdefault, values, values, strict=False))


def _create_key_sharing_dict(keys: tuple[str, ...]) -> Node:
    """Return an instance's attribute dict. Its copies share their keys in CPython, at under half a dict's size."""
    fields_class = type("Fields", (), {})
    template: Node = vars(fields_class())
    for key in keys:
        template[key] = None
    for _ in range(_WARM_UP_INSTANCE_COUNT):
        fields_class()
    return template
