"""Remove records from a store, or add padding. The other records keep their bytes, and the store keeps its layout."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import count, cycle, islice

from verify.runtime.nodes import (
    BOOT_COUNTER_LABEL,
    FieldRole,
    Node,
    classify_field,
    get_canonical_key_map,
    get_field_text,
    get_node_type,
    is_node,
)
from verify.store.lenient_json import encode_json
from verify.store.raw_json import RawContainer, RawJson, RawMember, split_container
from verify.store.records import MAX_WRAPPER_KEY_COUNT, Edge, UnclassifiedRecord
from verify.store.snapshot import Store, StoreDocument, StoreSection, iter_adjacency_edges, parse_store

_COUNT_KEY_PATTERN = re.compile(r"((n|num|total)_?)?(?P<record>node|edge)?s?_?([cC]ount|total)?")
_VECTOR_PATTERN = re.compile(rb"\[[-+\d\s.,eE]+\]")
_MAX_TEMPLATE_COUNT = 16
_MAX_SAMPLE_COUNT = 200
_MAX_COPIED_VALUE_BYTES = 64  # keeps padding nodes small
_ID_PLACEHOLDER = b"\0"
_PADDING_VALUES = frozendict(content=b'"Entry %b of many."' % _ID_PLACEHOLDER, label=b'"entry-%b"' % _ID_PLACEHOLDER)
_CONTENT_INDEPENDENT_ROLES = (FieldRole.CATEGORY, FieldRole.RANKING, FieldRole.TIMESTAMP)

type _NodePredicate = Callable[[Node], bool]
type _EdgePredicate = Callable[[str, str], bool]  # takes the ids of the source and the target


def extract_subset(data: bytes, ids: Collection[str], reference_store: Store | None = None) -> bytes:
    """Return the store with only the nodes in `ids` and the edges between them. `reference_store` speeds up parsing."""
    ids = set(ids)
    document = StoreDocument(data, reference_store)
    return filter_document(document, lambda node: node["id"] in ids, lambda *endpoints: ids.issuperset(endpoints))


def filter_document(document: StoreDocument, keep_node: _NodePredicate, keep_edge: _EdgePredicate) -> bytes:
    """Serialize the selected nodes and edges. A table row that refers to a removed node is removed with it."""
    node_ids = {node["id"] for node in document.store.nodes}
    removed_ids = node_ids - {node["id"] for node in document.store.nodes if keep_node(node)}

    def iter_kept_members(section: StoreSection) -> Iterator[RawMember]:
        for (key, text), entry in zip(section.container.members, section.records.entries, strict=True):
            if isinstance(entry, Edge):
                is_kept = keep_edge(entry.source, entry.target)
            elif isinstance(entry, dict):
                is_kept = keep_node(entry)
            elif section.is_adjacency_map and (targets := split_container(text)):
                _filter_adjacency_members(entry, targets, node_ids, keep_edge)
                is_kept = bool(targets.values) or key not in removed_ids
                text = targets.serialize_members()
            else:
                is_kept = removed_ids.isdisjoint([key] if section.is_keyed_by_node_id else get_referenced_ids(entry))
            if is_kept:
                yield key, text

    for section in document.sections:
        section.container.replace_members(iter_kept_members(section))
    return serialize_document(document)


def _filter_adjacency_members(
    entry: UnclassifiedRecord, targets: RawContainer, node_ids: Collection[str], keep_edge: _EdgePredicate
) -> None:
    members = iter_adjacency_members(entry, targets, node_ids)
    targets.replace_members(member for member, edge in members if edge and keep_edge(edge.source, edge.target))


def pad_store(
    data: bytes, min_node_count: int, reference_store: Store | None = None, include_vectors: bool = False
) -> bytes:
    """Return the store with at least `min_node_count` nodes. The new ones are small copies of its ordinary nodes."""
    document = StoreDocument(data, reference_store)
    nodes = document.store.nodes
    if not 0 < len(nodes) < min_node_count:
        return data
    section = max(document.sections, key=lambda section: len(section.records.nodes))
    texts = _select_ordinary_nodes(section)
    omitted_keys = _find_content_dependent_keys(nodes)
    sample = texts[:: len(texts) // _MAX_TEMPLATE_COUNT + 1]
    templates = [_build_template(text, include_vectors, omitted_keys) for text in sample]
    new_ids = islice(_iter_unused_ids(nodes), min_node_count - len(nodes))
    members = (
        (node_id, template.replace(_ID_PLACEHOLDER, node_id.encode()))
        for node_id, template in zip(new_ids, cycle(templates))
    )
    section.container.insert_members(find_insertion_index(section, dict), members)
    return serialize_document(document)


def find_insertion_index(section: StoreSection, entry_type: type) -> int:
    """Return the index after the last entry of `entry_type`, or else the last node, so a trailer stays last."""
    reversed_types = list(map(type, reversed(section.records.entries)))
    for candidate_type in (entry_type, dict):
        if candidate_type in reversed_types:
            return len(reversed_types) - reversed_types.index(candidate_type)
    return len(reversed_types)


def serialize_document(document: StoreDocument) -> bytes:
    """Serialize `document`, and update each count of nodes or edges that it states, since a runtime may trust it."""
    data = bytes(document.root_container.serialize_members())
    stated_counts = []
    for member in document.scalar_members:
        match = _COUNT_KEY_PATTERN.fullmatch(member.key)
        if match and type(member.value) is int and member.value == _count_records(document.store, match["record"]):
            stated_counts.append((member, match["record"]))
    if not stated_counts:
        return data
    edited_store = parse_store(data, document.store)
    for member, record_kind in stated_counts:
        member.container.set_member(member.key, encode_json(_count_records(edited_store, record_kind)))
    return bytes(document.root_container.serialize_members())


def _count_records(store: Store, record_kind: str | None) -> int:
    return len(store.edges if record_kind == "edge" else store.nodes)


def unwrap_node_fields(record: RawContainer) -> RawContainer:
    """Return the node that `record` wraps, or `record` itself."""
    if len(record.values) <= MAX_WRAPPER_KEY_COUNT:
        for child in map(record.get_child, range(len(record.values))):
            if child and is_node(dict.fromkeys(child.keys or ())):
                return child
    return record


def iter_adjacency_members(
    entry: UnclassifiedRecord, targets: RawContainer, node_ids: Collection[str]
) -> Iterator[tuple[RawMember, Edge | None]]:
    """Yield each member of a node's entry in an adjacency map, with the edge that it encodes."""
    for index, (key, text) in enumerate(targets.members):
        single_entry = UnclassifiedRecord(entry.key, [entry.value[index]] if key is None else {key: entry.value[key]})
        yield (key, text), next(iter_adjacency_edges(single_entry, node_ids), None)


def get_referenced_ids(row: UnclassifiedRecord) -> list[str]:
    return [value for value in row.value.values() if isinstance(value, str)] if isinstance(row.value, dict) else []


def _select_ordinary_nodes(section: StoreSection) -> list[RawJson]:
    """Return the JSON of the nodes to copy. Forget rules may match the other types and the boot counter."""
    type_counts = Counter(map(get_node_type, section.records.nodes))
    node_types = type_counts.keys() & {"Memory", "Knowledge"} or {type_counts.most_common(1)[0][0]}
    texts = []
    counter_texts = []
    for entry, text in zip(section.records.entries, section.container.values, strict=True):
        if not isinstance(entry, dict) or get_node_type(entry) not in node_types:
            continue
        if get_field_text(entry, "label") == BOOT_COUNTER_LABEL:
            counter_texts.append(text)
        else:
            texts.append(text)
    return texts or counter_texts[:1]


def _iter_unused_ids(nodes: list[Node]) -> Iterator[str]:
    used_ids = {node["id"] for node in nodes}
    prefix = "" if all(map(str.isdecimal, used_ids)) else "grown-"
    for number in count(len(nodes)):
        if (node_id := f"{prefix}{number}") not in used_ids:
            yield node_id


def _find_content_dependent_keys(nodes: list[Node]) -> set[str]:
    """Return the keys that a runtime may derive from the content, and so would correct in a copy with other content."""
    sample = nodes[:: len(nodes) // _MAX_SAMPLE_COUNT + 1]
    keys = set[str]().union(*sample) - {"id", "content", "label", "tags"}
    candidates = (key for key in keys if classify_field(key) not in _CONTENT_INDEPENDENT_ROLES)
    return {key for key in candidates if any(node.get(key) != sample[0].get(key) for node in sample)}


def _build_template(node_json: RawJson, include_vectors: bool, omitted_keys: Collection[str]) -> bytes:
    """Return a small copy of a node, with _ID_PLACEHOLDER for its id. A vector keeps only its length."""
    record = split_container(node_json)
    assert record
    fields = unwrap_node_fields(record)
    canonical_keys = get_canonical_key_map(tuple(fields.keys or ()))
    members: list[RawMember] = []
    for key, original_text in fields.members:
        name = key or ""
        name = canonical_keys.get(name, name)
        text = _get_padding_value(name, original_text)
        if len(text) <= _MAX_COPIED_VALUE_BYTES and name not in omitted_keys:
            members.append((key, text))
        elif include_vectors and _VECTOR_PATTERN.fullmatch(text):
            members.append((key, b"[1%b]" % (b",0" * bytes(text).count(b","))))
    fields.replace_members(members)
    return bytes(record.serialize_members())


def _get_padding_value(key: str, text: RawJson) -> RawJson:
    if key != "id":
        return _PADDING_VALUES.get(key, text)
    return b'"%b"' % _ID_PLACEHOLDER if bytes(text).startswith(b'"') else _ID_PLACEHOLDER
