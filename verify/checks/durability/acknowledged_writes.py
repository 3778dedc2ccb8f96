"""Attribute changes in memory to the requests that made them, and update the records' states.

A change belongs to an acknowledged request if it happened while that request was served and no background loop made it.
A node that a background loop creates later belongs to the request too, if it holds text that the request sent and did
not store: the soul queued the write.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl

from verify.checks.durability.observed_losses import LossKey, get_change_key, get_field_key, list_record_keys
from verify.checks.durability.record_states import RecordTable
from verify.checks.durability.store_views import StoreViews
from verify.checks.properties.replies import iter_json_leaves
from verify.checks.responses import is_acknowledged_write
from verify.contract.model import Route
from verify.contract.values import is_write_request
from verify.datamodel.events import NodeCreated, NodeForgotten
from verify.datamodel.history import Boot, History, Interval, SentRequest
from verify.runtime.nodes import FieldRole, Node, filter_nodes_by_id, find_tombstone_key, get_field_text, iter_node_ids
from verify.store.compare import Change, FieldChange, find_written_nodes
from verify.store.field_diff import has_role, is_number
from verify.store.snapshot import Store

# A shorter text, such as a role or a type, can occur inside unrelated content by chance, so it must match whole.
_MIN_EMBEDDED_TEXT_LENGTH = 12


class _QueuedText(NamedTuple):
    """Text that an acknowledged request sent, and that memory did not hold when the request ended."""

    text: str
    request: Route
    memory_before: Store


def is_numeric_change(field: FieldChange) -> bool:
    """Return whether `field` is a quantity that changed, as opposed to a text or a numbered category."""
    return is_number(field.before) and is_number(field.after) and not has_role(field.path, FieldRole.CATEGORY)


def is_acknowledged_interval(interval: Interval) -> bool:
    requests = interval.sent_requests
    return bool(requests) and all(is_acknowledged_write(request.exchange) for request in requests)


def identify_removed_record(removal: Change) -> tuple[str, str]:
    if removal.edge:
        return removal.edge.source, removal.edge.target
    return removal.node["id"], get_field_text(removal.node, "content")


def list_live_records(store: Store, node_ids: set[str]) -> set[tuple[str, str]]:
    """Return the nodes with `node_ids` and the edges from them, in the form of `identify_removed_record`."""
    nodes = [node for node in filter_nodes_by_id(store.nodes, node_ids) if not find_tombstone_key(node)]
    edges = {(edge.source, edge.target) for edge in store.edges if edge.source in node_ids}
    return edges | {(node["id"], get_field_text(node, "content")) for node in nodes}


class WriteTracker:
    def __init__(self, history: History, views: StoreViews, records: RecordTable) -> None:
        self._views = views
        self._records = records
        self._background_stacks = find_background_stacks(history.boots)
        self._queued_texts: list[_QueuedText] = []

    def start_boot(self) -> None:
        self._queued_texts = []

    def record_interval(self, interval: Interval, before: Store, after: Store, changes: Sequence[Change]) -> None:
        """Update the records for `interval`, in which memory went from `before` to `after` and lost `changes`."""
        background_ids = self._find_background_ids(interval)
        if is_acknowledged_interval(interval):
            self._acknowledge_changes(interval, before, after, background_ids)
            self._queue_unstored_texts(interval, before, after, background_ids)
        else:
            self._mark_unacknowledged_changes(before, after, changes)
            self._acknowledge_identifiable_writes(interval, before, after)
        if self._queued_texts:
            self._acknowledge_queued_writes(interval, before, after, background_ids)

    def _mark_unacknowledged_changes(self, before: Store, after: Store, changes: Sequence[Change]) -> None:
        if self._records.has_acknowledged_writes:
            additions = self._views.find_changes(after, before)
            for key in {key for change in (*changes, *additions) for key in list_record_keys(change)}:
                self._records.mark_indeterminate(key, before)

    def _acknowledge_identifiable_writes(self, interval: Interval, before: Store, after: Store) -> None:
        """Where only some requests were acknowledged, a node's id or content must show which one wrote it."""
        acknowledged = [request for request in interval.sent_requests if is_acknowledged_write(request.exchange)]
        if not acknowledged:
            return
        failed = [request for request in interval.sent_requests if not is_acknowledged_write(request.exchange)]
        written_nodes = find_written_nodes(before, after)
        existing_ids = set(iter_node_ids(filter_nodes_by_id(before.nodes, set(iter_node_ids(written_nodes)))))
        for node in written_nodes:
            writer = None if node["id"] in existing_ids else _find_request_by_response(node, acknowledged)
            if writer is None and not _find_request_by_text(node, failed):
                writer = _find_request_by_text(node, acknowledged)
            if writer:
                self._acknowledge_node(node, before, writer.declared_route)

    def _acknowledge_node(self, node: Node, before: Store, request: Route) -> None:
        is_new_node = not filter_nodes_by_id(before.nodes, {node["id"]})
        key = LossKey("deleted", node["id"]) if is_new_node else LossKey("changed", node["id"], field="content")
        self._records.acknowledge_write(key, request)

    def _find_background_ids(self, interval: Interval) -> set[str]:
        return {event.id for event in _iter_write_events(interval) if event.stack in self._background_stacks}

    def _acknowledge_changes(self, interval: Interval, before: Store, after: Store, background_ids: set[str]) -> None:
        last_request = interval.sent_requests[-1]
        request = last_request.declared_route
        sent_route = last_request.exchange.route
        request_text = f"{sent_route.request} {json.dumps(sent_route.json, default=str)}"
        # What the request added is what going back to `before` would lose.
        for addition in self._views.find_changes(after, before):
            if addition.node["id"] not in background_ids:
                for key in list_record_keys(addition):
                    self._records.acknowledge_write(key, request)
        changes = self._views.find_changes(before, after, exact=True)
        removals = []
        for change in changes:
            if change.node["id"] in background_ids:
                continue
            if change.kind == "deleted" or not change.fields:
                removals.append(change)
            else:
                self._acknowledge_field_changes(change, request, request_text)
        self._acknowledge_removals(removals, request, after)

    def _acknowledge_removals(self, removals: Sequence[Change], request: Route, after: Store) -> None:
        live_records = list_live_records(after, {removal.node["id"] for removal in removals}) if removals else set()
        for removal in removals:
            # A store that lists its deleted nodes in a table keeps the record, so its presence undoes nothing.
            is_absent = identify_removed_record(removal) not in live_records
            self._records.acknowledge_removal(get_change_key(removal), request, removal if is_absent else None)

    def _acknowledge_field_changes(self, change: Change, request: Route, request_text: str) -> None:
        numeric_changes: dict[LossKey, list[FieldChange]] = defaultdict(list)
        for field in change.fields:
            key = get_field_key(change, field)
            if not is_numeric_change(field):
                self._records.acknowledge_write(key, request)
            elif _is_requested_number(change.node["id"], field, request_text):
                numeric_changes[key].append(field)
        for key, fields in numeric_changes.items():
            self._records.acknowledge_write(key, request, fields)

    def _queue_unstored_texts(self, interval: Interval, before: Store, after: Store, background_ids: set[str]) -> None:
        own_nodes = [node for node in find_written_nodes(before, after) if node["id"] not in background_ids]
        for request in interval.sent_requests:
            for text in _iter_sent_texts(request.exchange.route):
                if not any(_has_text(node, text) for node in own_nodes):
                    self._queued_texts.append(_QueuedText(text, request.declared_route, before))

    def _acknowledge_queued_writes(
        self, interval: Interval, before: Store, after: Store, background_ids: set[str]
    ) -> None:
        nodes = find_written_nodes(before, after)
        if any(is_write_request(request.declared_route.request) for request in interval.sent_requests):
            nodes = filter_nodes_by_id(nodes, background_ids)
        for queued in list(self._queued_texts):
            node = next((node for node in nodes if _has_text(node, queued.text)), None)
            if node is None:
                continue
            self._queued_texts.remove(queued)
            # Text that was in memory already, such as a search query or a loop's constant, was not queued.
            if not any(_has_text(old_node, queued.text) for old_node in queued.memory_before.nodes):
                self._acknowledge_node(node, before, queued.request)


def _iter_write_events(interval: Interval) -> Iterator[NodeCreated | NodeForgotten]:
    return (event for event in interval.events if isinstance(event, NodeCreated | NodeForgotten))


def find_background_stacks(boots: Sequence[Boot]) -> set[tuple[str, ...]]:
    """Return the call stacks that write while no request is served. They can also run beside a handler."""
    idle_intervals = [interval for boot in boots for interval in boot.intervals if not interval.sent_requests]
    return {event.stack for interval in idle_intervals for event in _iter_write_events(interval)}


def _is_requested_number(node_id: str, field: FieldChange, request_text: str) -> bool:
    """Return whether the request asked for `field`'s change. Other numbers are read counts or concurrent decay."""
    if not node_id or node_id not in request_text:
        return False
    return has_role(field.path, FieldRole.RANKING) or f"{field.after:g}" in request_text.replace(node_id, "")


def _find_request_by_response(node: Node, requests: Sequence[SentRequest]) -> SentRequest | None:
    for request in requests:
        if any(value == node["id"] for _, value in iter_json_leaves(request.exchange.json)):
            return request
    return None


def _find_request_by_text(node: Node, requests: Sequence[SentRequest]) -> SentRequest | None:
    for request in requests:
        if any(_has_text(node, text) for text in _iter_sent_texts(request.exchange.route)):
            return request
    return None


def _iter_sent_texts(route: Route) -> Iterator[str]:
    query_values = [value for _, value in parse_qsl(route.request.partition("?")[2])]
    body_values = [value for _, value in iter_json_leaves(route.json)]
    return (value for value in (*body_values, *query_values) if isinstance(value, str) and value.strip())


def _has_text(node: Node, text: str) -> bool:
    content = get_field_text(node, "content")
    return text in content if len(text) >= _MIN_EMBEDDED_TEXT_LENGTH else text == content
