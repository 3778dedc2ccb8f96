"""Copy nodes, fields, edges and tables from a source store into a target store.

Invariants:
- The target keeps its layout, and a copied value keeps the source's bytes wherever that layout allows.
- Changes refer to records by identity, so they must come from stores that share the decoder of `reference_store`.
- Edits do not update `target_store`. To see their result, serialize the target and parse it again.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from verify.runtime.nodes import TOMBSTONE_KEYS, Node, find_tombstone_key, get_canonical_key_map, get_field_text
from verify.store.compare import Change, FieldChange
from verify.store.editing import find_insertion_index, iter_adjacency_members, serialize_document, unwrap_node_fields
from verify.store.field_diff import LIST_ITEM_KEY, FieldPath, RecordDiffer
from verify.store.lenient_json import encode_json, parse_json
from verify.store.raw_json import RawContainer, RawJson, RawMember, split_container
from verify.store.records import DecodedRecords, Edge, UnclassifiedRecord
from verify.store.rows import NO_MATCH, match_rows
from verify.store.snapshot import Store, StoreDocument, StoreSection, is_edge_section_name
from verify.store.tolerances import is_vector

type _EdgeKey = tuple[str, str, str]
type _EdgeLocation = tuple[StoreSection, RawContainer, int]  # the container that holds the edge, and its index there
type _EdgeMembers = list[tuple[str, RawMember]]  # each with the id of the edge's source


class IncompatibleLayoutError(Exception):
    """The message completes the sentence "The two stores ..."."""


class StoreMerger:
    def __init__(self, source: bytes, target: bytes, reference_store: Store) -> None:
        self._source = StoreDocument(source, reference_store)
        self._target = StoreDocument(target, reference_store)
        self.target_store = self._target.store

    @cached_property
    def _renamed_keys(self) -> dict[str, str]:
        """Map each top-level node key that the target's runtime has renamed to its new name."""
        target_nodes = {node["id"]: node for node in self.target_store.nodes}
        pairs = [(node, target_nodes[node["id"]]) for node in self._source.store.nodes if node["id"] in target_nodes]
        renamed_paths = RecordDiffer((), False, ()).detect_renamed_fields(pairs)
        return {old[0]: new[0] for old, new in renamed_paths.items() if len(old) == len(new) == 1}

    def serialize_target(self) -> bytes:
        return serialize_document(self._target)

    def restore_nodes(self, deletions: Sequence[Change], new_ids: dict[str, str]) -> None:
        """Insert each deleted node, and remove any version of it that is marked as deleted."""
        if not deletions:
            return
        node_sections = self._find_target_node_sections()
        marked_identities = {id(change.after) for change in deletions}
        for node, section, index in _iter_nodes(self._target):
            if id(node) in marked_identities:
                section.container.set_value(index, b"")
        lost_identities = {id(change.node) for change in deletions}
        for source in self._source.sections:
            if source.records.nodes:
                target = next((section for section in node_sections if section.name == source.name), node_sections[0])
                self._insert_nodes(source, target, lost_identities, new_ids)

    def _find_target_node_sections(self) -> list[StoreSection]:
        sections = [section for section in self._target.sections if section.records.nodes]
        if not sections:
            sections = [section for section in self._target.sections if section.name in ("", "nodes")]
        if not sections:
            raise IncompatibleLayoutError("do not store their nodes under the same key")
        return sections

    def _insert_nodes(
        self, source: StoreSection, target: StoreSection, lost_identities: set[int], new_ids: dict[str, str]
    ) -> None:
        """Insert each node after its predecessor in `source`, since a runtime may infer age from order."""
        target_indexes = {
            entry["id"]: index for index, entry in enumerate(target.records.entries) if isinstance(entry, dict)
        }
        insertion_index, example = _find_first_node(target)
        for entry, text in zip(source.records.entries, source.container.values, strict=True):
            if not isinstance(entry, dict):
                continue
            if id(entry) in lost_identities:
                node_id = str(new_ids.get(entry["id"], entry["id"]))
                converted_text = self._convert_node(entry, node_id, text, target, example)
                target.container.insert_members(insertion_index, [(node_id, converted_text)])
            if entry["id"] in target_indexes:
                insertion_index = target_indexes[entry["id"]] + 1

    def _convert_node(
        self, node: Node, node_id: str, text: RawJson, section: StoreSection, example: RawJson | None
    ) -> RawJson:
        """Return the node's JSON with the id `node_id`, and with the keys and the wrapper of the target's `example`."""
        fields = unwrap_node_fields(_require_container(split_container(text)))
        wrapper = _require_container(split_container(example or text))
        example_fields = unwrap_node_fields(wrapper)
        target_keys = self._renamed_keys | _get_key_aliases(example_fields)
        members = _rename_members(fields, target_keys)
        id_key = target_keys.get("id", "id")
        if id_key not in (example_fields.keys or ()) and section.container.keys is not None:
            members.pop(id_key, None)  # the section is keyed by id
        elif node_id != node["id"] or id_key not in members:
            members = {id_key: b"", **members}  # puts the id first
            members[id_key] = _encode_id(node_id, dict(example_fields.members).get(id_key))
        members = _add_record_type(members, example_fields)
        if list(members.items()) != fields.members:
            fields.replace_members(members.items())
        return _wrap_node(_fit_to_section(fields.serialize_members(), section), wrapper, example_fields)

    def remove_tombstones(self, node_ids: Collection[str]) -> None:
        """Remove `node_ids` from every list of deleted nodes."""
        for section in self._target.sections:
            for index, entry in enumerate(section.records.entries):
                if not isinstance(entry, UnclassifiedRecord):
                    continue
                fields = entry.value if isinstance(entry.value, dict) else {"id": entry.value}
                is_tombstone = section.name in TOMBSTONE_KEYS or find_tombstone_key(fields)
                if is_tombstone and (entry.key or get_field_text(fields, "id")) in node_ids:
                    section.container.set_value(index, b"")

    def restore_fields(self, changes: Sequence[Change]) -> None:
        source_texts = {id(node): section.container.values[index] for node, section, index in _iter_nodes(self._source)}
        target_locations = {id(node): (section.container, index) for node, section, index in _iter_nodes(self._target)}
        for change in changes:
            if change.kind == "table":
                self._restore_tables(change.fields)
            elif change.kind == "changed" and id(change.after) in target_locations:
                container, index = target_locations[id(change.after)]
                text = self._merge_record(container.values[index], source_texts[id(change.node)], change.fields)
                container.set_value(index, text)
        self._restore_edges(changes)

    def _merge_record(self, target_text: RawJson, source_text: RawJson, fields: Sequence[FieldChange]) -> RawJson:
        """Return `target_text` with the values that `source_text` has for `fields`."""
        record = split_container(target_text)
        source_record = split_container(source_text)
        if not (record and source_record) or None in (record.keys, source_record.keys):
            return source_text
        target_fields = unwrap_node_fields(record)
        source_fields = unwrap_node_fields(source_record)
        target_aliases = _get_key_aliases(target_fields)
        source_aliases = _get_key_aliases(source_fields)
        for field in fields:
            key = field.path[0]
            source_value = dict(source_fields.members).get(source_aliases.get(key, key))
            if source_value is None:  # the field's name was inferred from an adjacency map
                return source_text
            target_members = dict(target_fields.members)
            target_key = target_aliases.get(key, key if key in target_members else self._renamed_keys.get(key, key))
            target_fields.set_member(target_key, _merge_raw_value(target_members.get(target_key), source_value, field))
        return record.serialize_members()

    def _restore_tables(self, fields: Sequence[FieldChange]) -> None:
        merged_tables: Node = {}
        for field in fields:
            name = field.path[0]
            table = merged_tables.get(name, self.target_store.tables.get(name))
            merged_tables[name] = _merge_values(table, self._source.store.tables[name], field.path[1:])
        for name, table in merged_tables.items():
            parent, key = _find_parent_object(self._target.root_container, name)
            if parent:
                parent.set_member(key, encode_json(table))
            else:
                self._write_table_as_lines(name, table)

    def _write_table_as_lines(self, name: str, table: Any) -> None:
        """Write a table into JSON Lines: one row per line if either store has it so, or else as one line."""
        section = self._target.sections[0]
        old_rows = self.target_store.tables.get(name, [])
        row_indexes = [
            index
            for index, entry in enumerate(section.records.entries)
            if isinstance(entry, UnclassifiedRecord) and entry.value in old_rows
        ]
        for index in row_indexes:
            section.container.set_value(index, b"")
        lines = table if row_indexes or _has_row_per_line(self._source, name) else [{name: table}]
        section.container.insert_members(min(row_indexes, default=0), [(None, encode_json(line)) for line in lines])

    def _restore_edges(self, changes: Sequence[Change]) -> None:
        edge_changes = [(change.edge, change) for change in changes if change.edge]
        if not edge_changes:
            return
        source_ids = {edge.source for edge, _ in edge_changes}
        source_locations = dict(_iter_edge_locations(self._source, source_ids))
        target_locations = dict(_iter_edge_locations(self._target, source_ids))
        insertions: dict[int, _EdgeMembers] = defaultdict(list)  # by the identity of the source section
        for edge, change in edge_changes:
            section, container, index = source_locations[_get_edge_key(edge)]
            key, text = _get_member(container, index)
            if change.after is None or _has_other_relation(change):
                insertions[id(section)].append((edge.source, (key, text)))
            elif location := target_locations.get(_get_edge_key(Edge(edge.source, edge.target, change.after))):
                _, container, index = location
                container.set_value(index, self._merge_record(container.values[index], text, change.fields))
        self._insert_edges(insertions)

    def _insert_edges(self, insertions: dict[int, _EdgeMembers]) -> None:
        for source in self._source.sections:
            if id(source) in insertions:
                insert_members = _insert_adjacency_edges if source.is_adjacency_map else _insert_edge_records
                insert_members(self._resolve_edge_section(source), insertions[id(source)])

    def _resolve_edge_section(self, source: StoreSection) -> StoreSection:
        """Return the target's section for the edges of `source`. Create it if there is none."""
        if section := _find_edge_section(self._target.sections, source.name):
            if not _get_edge_format(section) <= _get_edge_format(source):
                raise IncompatibleLayoutError("use different formats for their edges")
            return section
        parent, key = _find_parent_object(self._target.root_container, source.name or "edges")
        if not parent:
            raise IncompatibleLayoutError("do not store their edges under the same key")
        index = parent.set_member(key, b"[]" if source.container.keys is None else b"{}")
        return StoreSection(source.name, _require_container(parent.get_child(index)), DecodedRecords.from_entries([]))


def _iter_nodes(document: StoreDocument) -> Iterator[tuple[Node, StoreSection, int]]:
    for section in document.sections:
        for index, entry in enumerate(section.records.entries):
            if isinstance(entry, dict):
                yield entry, section, index


def _find_first_node(section: StoreSection) -> tuple[int, RawJson | None]:
    """Return the index at which the nodes start, and the first remaining record from there on."""
    for index, entry in enumerate(section.records.entries):
        if isinstance(entry, dict):
            return index, next(filter(len, section.container.values[index:]), None)
    return min(len(section.container.values), 1), None  # after a header, if there is one


def _get_key_aliases(fields: RawContainer) -> dict[str, str]:
    """Map each canonical key to the alias that `fields` uses for it."""
    return {canonical: alias for alias, canonical in get_canonical_key_map(tuple(fields.keys or ())).items()}


def _rename_members(fields: RawContainer, target_keys: dict[str, str]) -> dict[str, RawJson]:
    canonical_keys = get_canonical_key_map(tuple(fields.keys or ()))
    members = {}
    for key, value in fields.members:
        name = key or ""
        name = canonical_keys.get(name, name)
        members[target_keys.get(name, name)] = value
    return members


def _encode_id(node_id: str, example_id: RawJson | None) -> bytes:
    is_numeric = node_id.isdecimal() and example_id is not None and not bytes(example_id).startswith(b'"')
    return node_id.encode() if is_numeric else encode_json(node_id)


def _add_record_type(members: dict[str, RawJson], example_fields: RawContainer) -> dict[str, RawJson]:
    """Prepend a member such as "type": "node" if `example_fields` has one."""
    type_members = {
        key or "": value for key, value in example_fields.members if bytes(value) == b'"node"' and key not in members
    }
    return type_members | members


def _wrap_node(text: RawJson, wrapper: RawContainer, example_fields: RawContainer) -> RawJson:
    if example_fields is wrapper:
        return text
    wrapper.replace_members(
        (key, text if value is example_fields.raw_json else value) for key, value in wrapper.members
    )
    return wrapper.serialize_members()


def _get_member(container: RawContainer, index: int) -> RawMember:
    return container.keys[index] if container.keys else None, container.values[index]


def _iter_edge_locations(
    document: StoreDocument, source_ids: Collection[str]
) -> Iterator[tuple[_EdgeKey, _EdgeLocation]]:
    node_ids = {node["id"] for node in document.store.nodes}
    for section in document.sections:
        for index, entry in enumerate(section.records.entries):
            if isinstance(entry, Edge) and entry.source in source_ids:
                yield _get_edge_key(entry), (section, section.container, index)
            elif section.is_adjacency_map and isinstance(entry, UnclassifiedRecord) and entry.key in source_ids:
                yield from _iter_adjacency_locations(section, index, entry, node_ids)


def _iter_adjacency_locations(
    section: StoreSection, entry_index: int, entry: UnclassifiedRecord, node_ids: Collection[str]
) -> Iterator[tuple[_EdgeKey, _EdgeLocation]]:
    if targets := section.container.get_child(entry_index):
        for index, (_, edge) in enumerate(iter_adjacency_members(entry, targets, node_ids)):
            if edge:
                yield _get_edge_key(edge), (section, targets, index)


def _get_edge_key(edge: Edge) -> _EdgeKey:
    return edge.source, edge.target, repr(edge.fields)


def _has_other_relation(change: Change) -> bool:
    """Return whether a text of the edge was replaced. Another relation between the same nodes is another edge."""
    return any(isinstance(field.before, str) and field.after for field in change.fields)


def _insert_edge_records(section: StoreSection, members: _EdgeMembers) -> None:
    used_keys = set(section.container.keys or ())
    index = find_insertion_index(section, Edge)
    for _, (key, text) in members:
        unused_key = f"{key}-restored" if key in used_keys else key
        section.container.insert_members(index, [(unused_key, _fit_to_section(text, section))])


def _insert_adjacency_edges(section: StoreSection, members: _EdgeMembers) -> None:
    container = section.container
    indexes = {key: index for index, key in enumerate(container.keys or ())}
    for source_id, (key, text) in members:
        if source_id not in indexes:
            indexes[source_id] = container.set_member(source_id, b"[]" if key is None else b"{}")
        targets = _require_container(container.get_child(indexes[source_id]))
        targets.insert_members(len(targets.values), [(key, text)])


def _find_edge_section(sections: list[StoreSection], name: str) -> StoreSection | None:
    """Return the best section for edges that the source stores under `name`."""
    same_name_sections = [section for section in sections if section.name == name]
    candidates = chain(
        (section for section in same_name_sections if section.records.edges),
        filter(_can_hold_edges, sections),
        same_name_sections,
        (section for section in sections if is_edge_section_name(section.name)),
    )
    return next(candidates, None)


def _can_hold_edges(section: StoreSection) -> bool:
    return bool(section.records.edges) or section.is_adjacency_map or section.container.is_json_lines


def _get_edge_format(section: StoreSection) -> set[object]:
    """Return the properties that must match for a runtime to read an edge. A section without edges has fewer."""
    is_list = section.container.keys is None
    for entry, text in zip(section.records.entries, section.container.values, strict=False):
        if isinstance(entry, Edge):
            return {is_list, _get_endpoint_keys(entry, text)}
        if not (section.is_adjacency_map and isinstance(entry, UnclassifiedRecord)):
            continue
        if isinstance(entry.value, list | dict) and entry.value:
            return {is_list, (type(entry.value), type(next(iter(entry.value))))}
    return {is_list}


def _get_endpoint_keys(edge: Edge, text: RawJson) -> frozenset[str]:
    record = parse_json(bytes(text))
    keys = ["0", "1"]
    if isinstance(record, dict):
        keys = [key for key in record if get_field_text(record, key) in (edge.source, edge.target)]
    return frozenset(keys) - {"id", *edge.fields}


def _find_parent_object(container: RawContainer, name: str) -> tuple[RawContainer | None, str]:
    """Return the object that holds the top-level value `name`, or should receive it, and its key there."""
    if container.is_json_lines:
        return _find_header_or_trailer(container, name), name
    if container.keys is None:
        return None, name
    first_key, dot, remainder = name.partition(".")
    if dot and first_key in container.keys and (child := container.get_child(container.keys.index(first_key))):
        return _find_parent_object(child, remainder)
    return container, name


def _find_header_or_trailer(lines: RawContainer, key: str) -> RawContainer | None:
    for line in map(lines.get_child, (0, len(lines.values) - 1)):
        if line and key in (line.keys or ()):
            return line
    return None


def _has_row_per_line(document: StoreDocument, table_name: str) -> bool:
    return document.root_container.is_json_lines and not _find_header_or_trailer(document.root_container, table_name)


def _merge_raw_value(target_value: RawJson | None, source_value: RawJson, field: FieldChange) -> RawJson:
    inner_path = field.path[1:]
    if not target_value or not (inner_path or isinstance(field.before, list)):
        return source_value
    source = parse_json(bytes(source_value))
    merged = _merge_values(parse_json(bytes(target_value)), source, inner_path)
    return source_value if merged == source else encode_json(merged)


def _merge_values(target: Any, source: Any, path: FieldPath) -> Any:
    """Return `target` with the value that `source` has at `path`."""
    if isinstance(target, dict) and isinstance(source, dict) and path and path[0] in source:
        return target | {path[0]: _merge_values(target.get(path[0]), source[path[0]], path[1:])}
    if isinstance(target, list) and isinstance(source, list) and not is_vector(source):
        return _merge_rows(target, source, path)
    return source


def _merge_rows(target: list[Any], source: list[Any], path: FieldPath) -> list[Any]:
    """Restore the rows of `source`, and keep the rows that `target` has gained."""
    merged = list(target)
    missing_rows = [row for row in source if row not in target]
    added_indexes = [index for index, row in enumerate(target) if row not in source]
    matches = match_rows(missing_rows, [target[index] for index in added_indexes])
    for row, match in zip(missing_rows, matches, strict=True):
        if match == NO_MATCH:
            merged.append(row)
        elif path[:1] == (LIST_ITEM_KEY,):
            index = added_indexes[match]
            merged[index] = _merge_values(target[index], row, path[1:])
    return merged


def _fit_to_section(text: RawJson, section: StoreSection) -> RawJson:
    """Return `text` on one line if `section` is JSON Lines."""
    return re.sub(rb"\n\s*", b"", text) if section.container.is_json_lines else text


def _require_container(container: RawContainer | None) -> RawContainer:
    if not container:
        raise IncompatibleLayoutError("use different formats for their records")
    return container
