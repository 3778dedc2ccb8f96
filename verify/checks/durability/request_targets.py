"""The nodes and edges that an explored request may remove or change because it names them.

A request names a node by the node's whole id, label or content, or by a name that was sent with the request that
created it. A refused request names nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from verify.checks.durability.acknowledged_writes import is_acknowledged_interval
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.properties.replies import iter_json_leaves
from verify.checks.responses import ResponseClass, classify_response
from verify.checks.suppressions import SuppressionLog, SuppressionReason
from verify.contract.model import ForgetRule, Step
from verify.contract.values import is_write_request, parse_request
from verify.datamodel.events import NodeCreated
from verify.datamodel.history import History, HttpExchange, Interval
from verify.runtime.nodes import Node, filter_nodes_by_id, get_field_text, get_node_type, iter_node_ids
from verify.store.compare import Change, find_written_nodes
from verify.store.snapshot import Edge, Store

_REMOVAL_REQUEST = re.compile(r"^DELETE |delete|forget|remove|trash|archive")
_JSON_CLOSING_CHARACTERS = ']}"\n'  # appending to a JSON text inserts before these
_MIN_APPENDED_LENGTH = 3


class _ServedRequests:
    """The requests of one interval, and their effect on memory."""

    def __init__(self, interval: Interval, before: Store, after: Store, is_under_fault: bool) -> None:
        exchanges = [request.exchange for request in interval.sent_requests]
        self.before = before
        self.after = after
        self.steps = [exchange.route for exchange in exchanges if isinstance(exchange.route, Step)]
        self.names = {name for step in self.steps for name in step.names}
        self.sent_ids = _list_sent_ids(self.steps)
        self.response_values = _list_response_values(exchanges)
        self.written_nodes = find_written_nodes(before, after)
        self.created_ids = _find_created_ids(interval, before, self.written_nodes)
        self.is_acknowledged = is_acknowledged_interval(interval)
        # Under an injected fault, an error can follow work that was done.
        has_failed = all(classify_response(exchange) is ResponseClass.FAILED for exchange in exchanges)
        self.is_refused = has_failed and not is_under_fault and not any(exchange.error for exchange in exchanges)

    @property
    def request(self) -> str:
        return self.steps[-1].request


class RequestTargets:
    def __init__(self, history: History) -> None:
        self._initial_ids = history.trial.initial_state.node_ids
        self._memory = history.trial.initial_state.store
        self._is_under_fault = any(boot.injected_fault_names for boot in history.boots)
        routes = [request.declared_route for boot in history.boots for request in boot.sent_requests]
        self._is_enabled = any(isinstance(route, Step) and (route.explore or route.names) for route in routes)
        self._current: _ServedRequests | None = None
        self._creator_by_id: dict[str, _ServedRequests] = {}
        self._names_by_id: dict[str, set[str]] = defaultdict(set)
        # Names that a request asked to remove, which a later sweep may do. Each maps to the ids created since.
        self._removed_names: dict[str, set[str]] = {}

    def start_interval(self, interval: Interval) -> list[ObservedLoss]:
        """Call this for each interval in order. Return the edges that an update dropped by re-creating its node."""
        before = self._memory
        if interval.memory_dump and interval.memory_dump.store:
            self._memory = interval.memory_dump.store
        self._current = None
        if not (interval.sent_requests and self._is_enabled):
            return []
        served = self._current = _ServedRequests(interval, before, self._memory, self._is_under_fault)
        self._record_names(served)
        return self._follow_acknowledged_requests(served, interval.end_time) if served.is_acknowledged else []

    def _follow_acknowledged_requests(self, served: _ServedRequests, virtual_time: float) -> list[ObservedLoss]:
        if all(_REMOVAL_REQUEST.search(step.request.partition("?")[0]) for step in served.steps):
            self._removed_names |= {name: set() for name in served.names if name}
        elif served.created_ids and any(step.stores for step in served.steps):
            return list(self._find_dropped_edges(served, virtual_time))
        return []

    def select_step_rules(
        self, interval: Interval, loss: ObservedLoss, contract_rules: tuple[ForgetRule, ...], log: SuppressionLog
    ) -> tuple[ForgetRule, ...]:
        """Return the rules that hold for `loss` in `interval` alone, which must be the current one."""
        if log.suppress_if(self._is_requested(loss), SuppressionReason.NAMED_BY_REQUEST, loss.key):
            return (ForgetRule(ids=(loss.id,)),)
        is_explored = self._current and any(step.explore for step in self._current.steps)
        if is_explored and not any(map(loss.is_matched_by, interval.forget_rules)):
            return contract_rules  # the gate chose how often to send it, so each bound holds for each request
        return interval.forget_rules

    def _record_names(self, served: _ServedRequests) -> None:
        for node in served.written_nodes:  # a request can rename a node
            if self._is_named(node, served.names):
                text = get_field_text(node, "label") + get_field_text(node, "content")
                self._names_by_id[node["id"]] |= {name for name in served.names if name and name in text}
        for node_id in served.created_ids:
            self._names_by_id[node_id] |= served.names | served.response_values
            self._creator_by_id[node_id] = served
        for ids_created_since in self._removed_names.values():
            ids_created_since |= served.created_ids

    def _is_requested(self, loss: ObservedLoss) -> bool:
        if loss.kind == "deleted" and self._is_awaiting_sweep(loss):
            return True
        served = self._current
        if served is None or served.is_refused:
            return False
        if loss.change and loss.change.edge:
            return self._is_edge_named(served, loss.change.edge)
        return loss.id in served.sent_ids or self._is_named(loss.node, served.names) or self._is_replaced(served, loss)

    def _is_awaiting_sweep(self, loss: ObservedLoss) -> bool:
        names = {name for name, ids_created_since in self._removed_names.items() if loss.id not in ids_created_since}
        return self._is_named(loss.node, names)

    def _is_edge_named(self, served: _ServedRequests, edge: Edge) -> bool:
        ends = {edge.source, edge.target}
        names = served.names - {""}
        named_ids = {node["id"] for node in served.before.nodes if self._is_named(node, names)}
        if ends <= named_ids:
            return True
        # A request may unlink one node from all others, as long as it does nothing else.
        only_unlinks = not served.written_nodes and _list_edge_ends(served.after) <= _list_edge_ends(served.before)
        return only_unlinks and len(named_ids) == 1 and named_ids <= ends

    def _is_named(self, node: Node, names: set[str]) -> bool:
        if not names:
            return False
        node_id = node["id"]
        texts = list(filter(None, (get_field_text(node, "label"), get_field_text(node, "content"))))
        if not names.isdisjoint((node_id, *texts, *self._names_by_id.get(node_id, ()))):
            return True
        # The gate does not see which request created a node on the engram server, so its text must show that.
        has_unknown_creator = node_id not in self._initial_ids and node_id not in self._creator_by_id
        return has_unknown_creator and any(_has_word(text, name) for name in names for text in texts)

    def _is_replaced(self, served: _ServedRequests, loss: ObservedLoss) -> bool:
        """A route may keep one node of its own: a PUT's path names it, or a new node extends its content."""
        creator = self._creator_by_id.get(loss.id)
        if creator is None or not served.names or creator.request != served.request:
            return False
        original_nodes = filter_nodes_by_id(creator.written_nodes, {loss.id})
        old_content = get_field_text(original_nodes[0], "content") if original_nodes else ""
        if any(_is_extension(get_field_text(node, "content"), old_content) for node in served.written_nodes):
            return True
        is_put = parse_request(served.request)[0] == "PUT"
        return is_put and self._is_only_node_of_route(served.before, creator, original_nodes)

    def _is_only_node_of_route(self, store: Store, creator: _ServedRequests, nodes: Sequence[Node]) -> bool:
        """A route that keeps several nodes of one type tells them apart by its body, so its path names none."""
        node_types = set(map(get_node_type, nodes))
        for node in store.nodes:
            other_creator = self._creator_by_id.get(node["id"], creator)
            is_from_same_route = other_creator is not creator and other_creator.request == creator.request
            if is_from_same_route and get_node_type(node) in node_types:
                return False
        return True

    def _find_dropped_edges(self, served: _ServedRequests, virtual_time: float) -> Iterator[ObservedLoss]:
        nodes_by_id = {node["id"]: node for node in served.before.nodes}
        removed_ids = nodes_by_id.keys() - set(iter_node_ids(served.after.nodes))
        remaining_ends = _list_edge_ends(served.after)
        for edge in served.before.edges:
            ends = (edge.source, edge.target)
            removed_ends = [end for end in ends if end in removed_ids]
            if len(removed_ends) != 1 or not nodes_by_id.keys() >= set(ends):
                continue
            removed_id = removed_ends[0]
            if not self._is_named(nodes_by_id[removed_id], served.names) or self._was_created_with(removed_id, ends):
                continue
            if remaining_ends.isdisjoint(_replace_end(ends, removed_id, new_id) for new_id in served.created_ids):
                yield ObservedLoss.from_change(
                    Change("edge", nodes_by_id[edge.source], (), edge), "memory", virtual_time
                )

    def _was_created_with(self, node_id: str, edge_ends: tuple[str, str]) -> bool:
        creator = self._creator_by_id.get(node_id)
        return creator is not None and edge_ends in _list_edge_ends(creator.after)


def _list_sent_ids(steps: Sequence[Step]) -> set[str]:
    """Return every value in the explored writes. An id names its node even in a fixed part of the path."""
    values: set[str] = set()
    for step in steps:
        if step.explore and is_write_request(step.request):
            values.update(re.split("[/?&=]", step.request))
            values.update(str(value) for _, value in iter_json_leaves(step.json))
    return values


def _list_response_values(exchanges: Sequence[HttpExchange]) -> set[str]:
    return {str(value) for exchange in exchanges for _, value in iter_json_leaves(exchange.json)} - {""}


def _find_created_ids(interval: Interval, before: Store, written_nodes: list[Node]) -> set[str]:
    written_ids = set(iter_node_ids(written_nodes))
    existing_ids = set(iter_node_ids(filter_nodes_by_id(before.nodes, written_ids)))
    return (written_ids - existing_ids) | {event.id for event in interval.events if isinstance(event, NodeCreated)}


def _has_word(text: str, word: str) -> bool:
    return bool(word and word in text and re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text))


def _is_extension(new_content: str, old_content: str) -> bool:
    is_longer = len(new_content) >= len(old_content) + _MIN_APPENDED_LENGTH
    return bool(old_content) and is_longer and old_content.rstrip(_JSON_CLOSING_CHARACTERS) in new_content


def _replace_end(ends: tuple[str, str], old_id: str, new_id: str) -> tuple[str, ...]:
    return tuple(new_id if end == old_id else end for end in ends)


def _list_edge_ends(store: Store) -> set[tuple[str, str]]:
    return {(edge.source, edge.target) for edge in store.edges}
