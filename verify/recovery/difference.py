"""Find what one snapshot file lost against another, and export the lost nodes as a snapshot."""

import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_bytes, write_atomically
from verify.base.text import escape_surrogates
from verify.checks.reporting.redaction import REDACTED
from verify.contract.model import Contract, ForgetRule
from verify.datamodel.coverage import Coverage
from verify.recovery.rule_matching import find_allowed_change_indexes, find_matching_rules
from verify.runtime.nodes import (
    IDENTIFIER_PATTERN,
    Node,
    get_field_text,
    get_node_type,
    has_public_label,
    iter_node_ids,
)
from verify.store.compare import Change, compare_stores
from verify.store.editing import filter_document
from verify.store.raw_json import close_truncated_json
from verify.store.snapshot import MAX_SNAPSHOT_BYTES, Store, StoreDocument, StoreParseError, parse_store, read_snapshot


class SnapshotSummary(Struct, frozen=True):
    file: str
    sha256: str
    nodes: int
    edges: int
    damage: str | None = None  # why no runtime can load it; the counts are then of its complete records


class LossEntry(Struct, frozen=True):
    id: str
    kind: Literal["deleted", "changed", "edge", "table"]
    label: str
    node_type: str
    detail: str
    rules: tuple[str, ...]  # the contract's forget rules that match it; in `losses`, one of their bounds is exceeded
    content: str | None  # only with `show_content`


class Difference(Struct, frozen=True, kw_only=True):
    """This is also the JSON report, field for field."""

    format: Literal[1] = 1
    lost: bool
    before: SnapshotSummary
    after: SnapshotSummary
    added: int  # nodes with a new id
    volatile: tuple[str, ...]
    coverage: Coverage
    losses: tuple[LossEntry, ...]
    covered: tuple[LossEntry, ...] = ()  # by a forget rule, or already marked as deleted; not counted as lost


class SnapshotComparison(Struct, frozen=True):
    difference: Difference
    before_data: bytes  # the bytes of the earlier snapshot
    before_store: Store
    changes: list[Change]


def compare_snapshot_files(
    before_file: Path, after_file: Path, contract: Contract | None, show_content: bool
) -> SnapshotComparison:
    before_data, before = read_snapshot(before_file, None, MAX_SNAPSHOT_BYTES)
    after_data, after, damage = _read_possibly_truncated_snapshot(after_file, before)
    volatile = contract.store.volatile if contract else ()
    rules = contract.boot_forget_rules if contract else ()
    losses, allowed, _ = find_store_losses(before, after, volatile, rules)
    query = "every node, field, edge and table"
    difference = Difference(
        lost=bool(losses or damage),
        before=_summarize_snapshot(before_file, before_data, before),
        after=_summarize_snapshot(after_file, after_data, after, damage),
        added=len({node["id"] for node in after.nodes} - {node["id"] for node in before.nodes}),
        volatile=volatile,
        coverage=Coverage.create_complete(
            escape_surrogates(str(before_file)), query, len(before.nodes), "the two files on disk only"
        ),
        losses=tuple(build_loss_entry(change, rules, show_content) for change in losses),
        covered=tuple(build_loss_entry(change, rules, show_content) for change in allowed),
    )
    return SnapshotComparison(difference, before_data, before, losses)


def find_store_losses(
    before: Store, after: Store, volatile: Collection[str], rules: Sequence[ForgetRule]
) -> tuple[list[Change], list[Change], float]:
    """Return the losses, the changes that `rules` allow, and the seconds between the stores' newest nodes."""
    before_time = before.get_latest_creation_time(time.time())
    after_time = after.get_latest_creation_time(time.time())
    elapsed_seconds = max(after_time - before_time, 0) if before_time else 0
    changes = compare_stores(before, after, volatile, elapsed_seconds=elapsed_seconds)
    allowed_indexes = find_allowed_change_indexes(changes, before, after, rules, max(before_time, after_time))
    losses = [change for index, change in enumerate(changes) if index not in allowed_indexes]
    return losses, [changes[index] for index in sorted(allowed_indexes)], elapsed_seconds


def build_loss_entry(change: Change, rules: Sequence[ForgetRule] = (), show_content: bool = False) -> LossEntry:
    node = change.node
    matching_rules = find_matching_rules(node, rules) if change.kind in ("deleted", "changed") else []
    label = get_field_text(node, "label")
    node_type = get_node_type(node)
    if not (show_content or _is_label_safe_to_show(node, matching_rules)):
        label = REDACTED
    if not (show_content or IDENTIFIER_PATTERN.fullmatch(node_type)):
        node_type = REDACTED
    return LossEntry(
        id=escape_surrogates(node["id"]),
        kind=change.kind,
        label=escape_surrogates(label),
        node_type=escape_surrogates(node_type),
        detail=escape_surrogates(change.detail),
        rules=tuple(map(str, matching_rules)),
        content=escape_surrogates(get_field_text(node, "content")) if show_content else None,
    )


def _is_label_safe_to_show(node: Node, matching_rules: Sequence[ForgetRule]) -> bool:
    label = get_field_text(node, "label")
    if not label or any(rule.label == label for rule in matching_rules):
        return True
    content = get_field_text(node, "content")
    is_content_prefix = ":" not in label and content.lower().startswith(label.lower().rstrip("."))
    return has_public_label(node) and not is_content_prefix


def export_lost_nodes(comparison: SnapshotComparison, file: Path, inputs: Iterable[Path]) -> int:
    """Write the earlier versions of the lost nodes, their edges and the lost edges. Return the number of nodes."""
    lost_nodes = [change.node for change in comparison.changes if change.kind in ("deleted", "changed")]
    lost_identities = set(map(id, lost_nodes))
    lost_ids = set(iter_node_ids(lost_nodes))
    lost_endpoints = {(change.edge.source, change.edge.target) for change in comparison.changes if change.edge}
    data = filter_document(
        StoreDocument(comparison.before_data, comparison.before_store),
        keep_node=lambda node: id(node) in lost_identities,
        keep_edge=lambda *endpoints: endpoints in lost_endpoints or not lost_ids.isdisjoint(endpoints),
    )
    exported_nodes = parse_store(data).nodes if lost_nodes else []
    if set(iter_node_ids(exported_nodes)) != lost_ids:
        raise InputError(f"{comparison.difference.before.file}: nodes cannot be exported from its layout")
    write_new_file(file, data, inputs)
    return len(exported_nodes)


def write_new_file(file: Path, data: bytes, inputs: Iterable[Path]) -> None:
    """Write `data` with mode 0600. Never replace an input or other data, which may be the only copy."""
    if os.path.realpath(file) in map(os.path.realpath, inputs):
        raise InputError(f"{file}: is an input of this run, so it cannot be the output")
    if file.is_symlink() or (file.exists() and not (file.is_file() and read_bytes(file) in (b"", data))):
        raise InputError(f"{file}: already exists; give the result a new name")
    write_atomically(file, data, mode=0o600)


def _read_possibly_truncated_snapshot(file: Path, reference_store: Store) -> tuple[bytes, Store, str | None]:
    """Return the bytes, the complete records and any damage. An interrupted save is a loss to report, not bad input."""
    try:
        return *read_snapshot(file, reference_store, MAX_SNAPSHOT_BYTES), None
    except InputError as error:
        if not isinstance(error.__cause__, StoreParseError):
            raise
        data = read_bytes(file)
        written_data = data.rstrip(b"\0")  # after a crash, blocks that were never written read as zeros
        if not written_data.strip():
            return data, Store(), "it is empty"
        if closed_json := close_truncated_json(written_data):
            with suppress(StoreParseError):
                return data, _parse_complete_records(closed_json), f"it is cut short after {len(written_data):,} bytes"
        raise


def _parse_complete_records(closed_json: bytes) -> Store:
    try:
        return parse_store(closed_json)
    except StoreParseError as error:
        if error.__cause__:  # a syntax error before the point of truncation
            raise
        return Store()


def _summarize_snapshot(file: Path, data: bytes, store: Store, damage: str | None = None) -> SnapshotSummary:
    return SnapshotSummary(
        escape_surrogates(str(file)), compute_sha256(data), len(store.nodes), len(store.edges), damage
    )
