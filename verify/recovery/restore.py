"""Add to the current store what it lost against a backup. Nothing that was written since the backup is removed."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from verify.base.errors import InputError
from verify.base.text import format_list
from verify.contract.model import BOOT_COUNTER_RULE, Contract
from verify.recovery.difference import find_store_losses, write_new_file
from verify.runtime.nodes import FieldRole, Node, get_creation_time, get_field_text, iter_node_ids
from verify.store.compare import Change, FieldChange, compare_stores
from verify.store.field_diff import encode_with_surrogates, has_role
from verify.store.merge import IncompatibleLayoutError, StoreMerger
from verify.store.snapshot import MAX_SNAPSHOT_BYTES, Store, parse_store, read_snapshot

_NON_TEXT_ROLES = (FieldRole.CATEGORY, FieldRole.TIMESTAMP, FieldRole.VECTOR)
_EMPTY_TEXTS = ("", "[]", "{}")


class RestoreResult(Struct, frozen=True):
    restored_changes: list[Change]
    renamed_ids: dict[str, str]  # the new id of each node whose id a newer node has reused
    allowed_count: int  # by a forget rule
    skipped_count: int
    retained_edits: list[Change]  # texts that may have been edited since the backup, and so are not reverted


def restore_from_backup(
    backup_file: Path,
    store_file: Path,
    output_file: Path,
    contract: Contract | None = None,
    skip: Collection[str] = (),
    revert: Collection[str] = (),
    input_files: Sequence[Path] = (),
) -> RestoreResult:
    """Write the restored store to `output_file`, which may not be one of `input_files`.

    `skip` holds ids, and globs of ids or labels. `revert` names fields whose text is restored even if it was edited.
    """
    backup_data, backup = read_snapshot(backup_file, None, MAX_SNAPSHOT_BYTES)
    data, current = read_snapshot(store_file, backup, MAX_SNAPSHOT_BYTES)
    volatile = contract.store.volatile if contract else ()
    rules = contract.boot_forget_rules if contract else (BOOT_COUNTER_RULE,)
    skipped_ids = _resolve_skipped_ids(backup, skip, backup_file)
    losses, allowed, elapsed_seconds = find_store_losses(backup, current, volatile, rules)
    selected = [change for change in losses if change.node["id"] not in skipped_ids]
    deletions, listed_deletions = _partition_deletions(selected)
    overwritten = [Change("deleted", change.node) for change in filter(_is_id_reuse, selected)]
    renamed_ids = _assign_new_ids(_list_node_ids(overwritten), backup, current)
    insertions = deletions + overwritten
    try:
        merger = StoreMerger(backup_data, data, backup)
        merger.restore_nodes(insertions, renamed_ids)
        merger.remove_tombstones(set(_list_node_ids(deletions + listed_deletions)))
        # Missing edges and table rows show only once their nodes have been restored.
        merger = StoreMerger(backup_data, merger.serialize_target(), backup)
        remaining = _exclude_changes(
            compare_stores(backup, merger.target_store, volatile, elapsed_seconds=elapsed_seconds),
            node_ids={*skipped_ids, *renamed_ids, *_list_node_ids(allowed)},
            endpoint_ids={*skipped_ids.intersection(iter_node_ids(current.nodes)), *renamed_ids},
        )
        repairs, retained_edits = _partition_edits(remaining, revert)
        merger.restore_fields(repairs)
        data = merger.serialize_target()
    except IncompatibleLayoutError as error:
        raise InputError(
            f"{backup_file} and {store_file} {error}. Boot the current soul once on a copy of the backup, "
            "and restore from that"
        ) from error
    _validate_node_count(parse_store(data, backup), current, insertions, store_file)
    write_new_file(output_file, data, [backup_file, store_file, *input_files])
    restored_changes = insertions + listed_deletions + repairs
    return RestoreResult(restored_changes, renamed_ids, len(allowed), len(losses) - len(selected), retained_edits)


def _list_node_ids(changes: Iterable[Change]) -> list[str]:
    return [change.node["id"] for change in changes]


def _resolve_skipped_ids(backup: Store, patterns: Collection[str], backup_file: Path) -> set[str]:
    """Raise InputError if a pattern matches nothing: a typo must not undo a requested deletion."""
    backup_ids = set(iter_node_ids(backup.nodes))
    skipped_ids = backup_ids.intersection(patterns)
    unmatched_patterns = []
    for pattern in patterns:
        if pattern in backup_ids:
            continue
        matched_ids = {node["id"] for node in backup.nodes if _matches_pattern(node, pattern)}
        skipped_ids |= matched_ids
        if not matched_ids:
            unmatched_patterns.append(pattern)
    if unmatched_patterns:
        names = format_list(unmatched_patterns)
        raise InputError(f"{backup_file}: no node has an id or a label like {names}, so there is nothing to skip")
    return skipped_ids


def _matches_pattern(node: Node, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in (node["id"], get_field_text(node, "label")))


def _partition_deletions(changes: Iterable[Change]) -> tuple[list[Change], list[Change]]:
    """Return the nodes that are missing or marked as deleted, and those that only a table lists as deleted."""
    deletions = []
    listed_deletions = []
    for change in changes:
        if change.kind != "deleted":
            continue
        if change.fields and not change.after:
            listed_deletions.append(change)
        else:
            deletions.append(change)
    return deletions, listed_deletions


def _is_id_reuse(change: Change) -> bool:
    """Return whether the runtime issued the id again, so that a newer node overwrote the older one."""
    if change.kind != "changed" or not change.after or change.node.get("content") == change.after.get("content"):
        return False
    earlier_time = get_creation_time(change.node)
    later_time = get_creation_time(change.after)
    is_newer = bool(earlier_time and later_time and later_time > earlier_time)
    return is_newer and {"content", "created_at"} <= {field.name for field in change.fields}


def _assign_new_ids(node_ids: Sequence[str], backup: Store, current: Store) -> dict[str, str]:
    if not node_ids:
        return {}
    used_ids = {*iter_node_ids(backup.nodes), *iter_node_ids(current.nodes)}
    unused_numbers = count(1 + max(map(int, filter(str.isdecimal, used_ids)), default=0))
    new_ids = {}
    for node_id in node_ids:
        new_id = str(next(unused_numbers)) if node_id.isdecimal() else f"{node_id}-restored"
        while new_id in used_ids:
            new_id += "-again"
        new_ids[node_id] = new_id
    return new_ids


def _exclude_changes(changes: Iterable[Change], node_ids: set[str], endpoint_ids: set[str]) -> list[Change]:
    """Leave out the changes of the nodes in `node_ids`, and of the edges with an endpoint in `endpoint_ids`."""

    def is_included(change: Change) -> bool:
        if change.edge:
            return endpoint_ids.isdisjoint((change.node["id"], change.edge.target))
        return change.node["id"] not in node_ids

    return list(filter(is_included, changes))


def _partition_edits(changes: Iterable[Change], revert: Collection[str]) -> tuple[list[Change], list[Change]]:
    """Split each change into the fields to repair and the edited texts to keep."""
    repairs = []
    retained_edits = []
    for change in changes:
        edited_fields = tuple(field for field in _find_edited_fields(change) if field.name not in revert)
        damaged_fields = tuple(field for field in change.fields if field not in edited_fields)
        if edited_fields:
            retained_edits.append(replace(change, fields=edited_fields))
        if damaged_fields or change.edge:
            repairs.append(replace(change, fields=damaged_fields))
    return repairs, retained_edits


def _find_edited_fields(change: Change) -> list[FieldChange]:
    if change.kind not in ("changed", "table"):
        return []
    later_fields = (change.after or {}).items()
    has_edit_time = any(
        key.startswith(("updated", "modified")) and value != change.node.get(key) for key, value in later_fields
    )
    return [field for field in change.fields if _is_text_edit(field, has_edit_time)]


def _is_text_edit(field: FieldChange, has_edit_time: bool) -> bool:
    """Return whether the new text may be a correction. An empty text is damage, as is an undated prefix."""
    if not (isinstance(field.before, str) and isinstance(field.after, str)) or field.after in _EMPTY_TEXTS:
        return False
    if any(has_role(field.path, role) for role in _NON_TEXT_ROLES):
        return False
    return has_edit_time or not encode_with_surrogates(field.before).startswith(encode_with_surrogates(field.after))


def _validate_node_count(restored: Store, current: Store, insertions: Iterable[Change], store_file: Path) -> None:
    expected_count = len(current.nodes) + sum(not change.after for change in insertions)
    if len(restored.nodes) != expected_count:
        raise InputError(
            f"{store_file}: nodes cannot be restored into its layout: "
            f"expected {expected_count:,} nodes in the result, got {len(restored.nodes):,}"
        )
