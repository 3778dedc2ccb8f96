"""Recognize the losses that the previous release also causes when this build takes no part.

A faulty release must not block its own fix. But a function that was already faulty is no excuse for new damage, so a
loss is preexisting only if the control lost the same record, or lost a record of the same origin in the same way.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Self

from verify.checks.context import EvaluatedBoot
from verify.checks.durability.acknowledged_writes import find_background_stacks, is_acknowledged_interval
from verify.checks.durability.observed_losses import ObservedLoss
from verify.datamodel.case import Case
from verify.datamodel.events import NodeCreated
from verify.datamodel.history import Boot
from verify.runtime.nodes import filter_nodes_by_id, get_field_text, get_node_type
from verify.store.compare import compare_stores
from verify.store.snapshot import Store


class _Source(Enum):
    INITIAL_STORE = auto()
    REQUEST = auto()
    BACKGROUND = auto()  # created at boot or by a timer
    RECLASSIFIED = auto()  # in the initial store, with a label or a type that a later boot changed


class _Origin(NamedTuple):
    """Identifies a node across trials, in each of which a node that the soul creates has another id."""

    source: _Source
    name: str = ""  # the request, or the label of a background node


_INITIAL_ORIGIN = _Origin(_Source.INITIAL_STORE)
_ANY_RECORD = sentinel("_ANY_RECORD")


class PreexistingLosses:
    def __init__(self, signatures: Iterable[Hashable] = ()) -> None:
        self._signatures = frozenset(signatures)

    @classmethod
    def from_runtime(cls, previous_case: Case) -> Self:
        """Return what the previous runtime dropped during seeding, and so cannot be seen to lose in the control."""
        return cls(
            (loss.kind, _ANY_RECORD, name)
            for loss in _iter_seeding_losses(previous_case)
            for name in _list_fields(loss)
        )

    def add_control_boots(self, control_boots: Sequence[EvaluatedBoot]) -> Self:
        """Return a copy that also recognizes the disallowed losses of `control_boots`."""
        signatures = set(self._signatures)
        for evaluated_boot in control_boots:
            origins = _OriginFinder(evaluated_boot)
            for evaluation in evaluated_boot.disallowed_evaluations:
                loss = evaluation.loss
                origin = origins.find_origin(loss)
                signatures |= _get_record_signatures(loss, origin)
                if loss.stack:
                    signatures.add((loss.stack, origin))
        return type(self)(signatures)

    def create_matcher(self, evaluated_boot: EvaluatedBoot) -> Callable[[ObservedLoss], bool]:
        """Return a predicate that tells whether a disallowed loss of `evaluated_boot` is preexisting."""
        origins = _OriginFinder(evaluated_boot)
        return lambda loss: self._is_preexisting(loss, origins.find_origin(loss))

    def _is_preexisting(self, loss: ObservedLoss, origin: _Origin) -> bool:
        if _get_record_signatures(loss, origin) <= self._signatures:
            return True
        if {(loss.kind, _ANY_RECORD, name) for name in _list_fields(loss)} <= self._signatures:
            return True
        # A function that deletes search hits takes other nodes in each trial, the soul's own bookkeeping among them.
        is_indiscriminate = origin.source is _Source.BACKGROUND and (loss.stack, _INITIAL_ORIGIN) in self._signatures
        return is_indiscriminate or (loss.stack, origin) in self._signatures


class _OriginFinder:
    def __init__(self, evaluated_boot: EvaluatedBoot) -> None:
        self._initial_state = evaluated_boot.initial_state
        self._request_by_node_id = _map_created_ids_to_requests(evaluated_boot.durability.history.boots)
        lost_ids = {evaluation.loss.id for evaluation in evaluated_boot.disallowed_evaluations}
        initial_nodes = filter_nodes_by_id(self._initial_state.store.nodes, lost_ids)
        self._initial_classes = {
            (node["id"], get_field_text(node, "label"), get_node_type(node)) for node in initial_nodes
        }

    def find_origin(self, loss: ObservedLoss) -> _Origin:
        if loss.id in self._initial_state.node_ids:
            is_unchanged = not loss.is_identified or loss.identity[:3] in self._initial_classes
            return _INITIAL_ORIGIN if is_unchanged else _Origin(_Source.RECLASSIFIED)
        if loss.acknowledged_request:
            return _Origin(_Source.REQUEST, loss.acknowledged_request.request)
        if request := self._request_by_node_id.get(loss.id):
            return _Origin(_Source.REQUEST, request)
        return _Origin(_Source.BACKGROUND, get_field_text(loss.node, "label"))


def _map_created_ids_to_requests(boots: Sequence[Boot]) -> dict[str, str]:
    """Return the request during which each node was created, leaving out those of a background loop."""
    background_stacks = find_background_stacks(boots)
    request_by_node_id = {}
    for interval in (interval for boot in boots for interval in boot.intervals):
        if is_acknowledged_interval(interval):
            for event in interval.events:
                if isinstance(event, NodeCreated) and event.stack not in background_stacks:
                    request_by_node_id[event.id] = interval.sent_requests[-1].declared_route.request
    return request_by_node_id


def _get_record_signatures(loss: ObservedLoss, origin: _Origin) -> set[Hashable]:
    record: Hashable = origin
    if origin.source in (_Source.INITIAL_STORE, _Source.RECLASSIFIED):
        record = loss.key
    elif loss.fields:
        record = None  # a field that is lost from one created node is lost from any
    return {(loss.kind, record, name) for name in _list_fields(loss)}


def _list_fields(loss: ObservedLoss) -> tuple[str, ...]:
    return loss.field_names or ("",)


def _iter_seeding_losses(previous_case: Case) -> Iterator[ObservedLoss]:
    for seed_result in previous_case.seed_results:
        saved_store = seed_result.saved_dump.store if seed_result.saved_dump else None
        if saved_store is None:
            continue
        for store in (seed_result.base_state.store, Store(seed_result.nodes, seed_result.edges)):
            for change in compare_stores(store, saved_store):
                if change.fields or (change.edge and not saved_store.edges):
                    yield ObservedLoss.from_change(change, "disk")
