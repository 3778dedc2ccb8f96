"""Compare the first memory dump of a boot with what the home must hold."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from verify.checks.durability.acknowledged_writes import identify_removed_record, is_numeric_change, list_live_records
from verify.checks.durability.observed_losses import LossKey, ObservedLoss, get_field_key
from verify.checks.durability.record_states import RecordState, RecordTable, View
from verify.checks.durability.store_views import StoreViews
from verify.checks.suppressions import SuppressionLog, SuppressionReason
from verify.contract.model import Route
from verify.datamodel.events import NodeCreated, NodeForgotten, StoreLoaded
from verify.datamodel.history import Boot
from verify.runtime.nodes import Node, filter_nodes_by_id, get_field_text, iter_node_ids
from verify.store.compare import Change, FieldChange
from verify.store.snapshot import Store

# A number was reverted if it is back within this share of the acknowledged step from its old value, and the restart
# moved it by more than half of that step. Decay moves numbers too, but by less.
_MAX_REVERTED_DISTANCE = 1 / 4
_MIN_RESTART_DISTANCE = 1 / 2


class LoadResult(NamedTuple):
    losses: list[ObservedLoss]
    deferred_losses: list[ObservedLoss]  # missing under an injected fault, and still expected in the next boot


class RestartCheck(Struct, frozen=True):
    boot: Boot
    is_first_boot: bool
    views: StoreViews
    records: RecordTable
    log: SuppressionLog

    def select_required_losses(self, losses: Sequence[ObservedLoss], first_dump: Store) -> LoadResult:
        """Return those of `losses`, the differences between `views.memory` and `first_dump`, that are violations."""
        caused_by_boot, missing = self._partition_by_cause(losses)
        missing = self.exclude_counted_losses(missing, "memory")
        if not self.is_first_boot:
            caused_by_boot = self._exclude_reused_ids(caused_by_boot, first_dump)
            missing = self._exclude_unrequired_records(missing, first_dump)
        missing = self._exclude_unfetched_nodes(missing)

        # What a boot could not load under a fault is lost only if a fault-free boot lacks it too.
        is_under_fault = bool(self.boot.injected_fault_names)
        deferred_losses = missing if is_under_fault else []
        missing = self.log.exclude_losses(missing, SuppressionReason.LOADED_UNDER_FAULT, lambda _: is_under_fault)
        return LoadResult(caused_by_boot + missing, deferred_losses)

    def exclude_counted_losses(self, losses: Sequence[ObservedLoss], view: View) -> list[ObservedLoss]:
        """Suppress what only `view` shows, if an earlier boot showed it to another witness."""

        def is_counted(loss: ObservedLoss, key: LossKey) -> bool:
            return loss.is_seen_only_by(view) and view in self.records.get_record(key).stale_views

        def is_reported(loss: ObservedLoss, key: LossKey) -> bool:
            return is_counted(loss, key) and self.records.get_record(key).state is RecordState.LOST

        def is_released(loss: ObservedLoss, key: LossKey) -> bool:
            return is_counted(loss, key) and not is_reported(loss, key)

        unreported = self.log.exclude_records(losses, SuppressionReason.ALREADY_REPORTED, is_reported)
        return self.log.exclude_records(unreported, SuppressionReason.ALREADY_RELEASED, is_released)

    def find_request(self, loss: ObservedLoss) -> Route | None:
        """Return the acknowledged request that wrote what `loss` lacks."""
        requests = (self.records.get_record(key).request for key in loss.record_keys)
        return next(filter(None, requests), None)

    def find_writes_missing_on_disk(self, disk: Store) -> list[ObservedLoss]:
        """Return the acknowledged writes that `disk` lacks, for a last boot that did not start and so has no dump."""
        if not self.records.has_acknowledged_writes:
            return []
        changes = self.views.find_changes(self.views.memory, disk)
        losses = [ObservedLoss.from_change(change, "disk", self.boot.end_time) for change in changes]
        return self.log.exclude_records(
            filter(self.find_request, losses),
            SuppressionReason.UNACKNOWLEDGED_CHANGE,
            lambda _, key: self._has_acceptable_value(key, disk),
        )

    def find_reverted_writes(self, first_dump: Store) -> list[ObservedLoss]:
        """Return the acknowledged removals and numbers that the restart undid. A comparison alone allows both."""
        if self.boot.injected_fault_names or not self.records.has_acknowledged_writes:
            return []
        return [*self._find_undone_removals(first_dump), *self._find_reverted_numbers(first_dump)]

    def _partition_by_cause(self, losses: Sequence[ObservedLoss]) -> tuple[list[ObservedLoss], list[ObservedLoss]]:
        """Return the losses of nodes that this boot forgot or created while starting, and then the others."""
        touched_ids = set(iter_node_ids(self.boot.created_nodes)) - _find_ids_created_after_load(self.boot)
        touched_ids |= {event.id for event in self.boot.get_events(NodeForgotten)}
        caused_by_boot = []
        missing = []
        for loss in losses:
            if loss.id in touched_ids and loss.kind != "edge":
                caused_by_boot.append(loss)
            else:
                missing.append(loss)
        return caused_by_boot, missing

    def _exclude_unrequired_records(self, losses: list[ObservedLoss], first_dump: Store) -> list[ObservedLoss]:
        def is_unpersisted(key: LossKey) -> bool:
            return not self.views.is_persisted_record_lost(key, first_dump)

        def is_never_persisted(_: ObservedLoss, key: LossKey) -> bool:
            return not self.records.get_record(key).request and is_unpersisted(key)

        def is_unacknowledged(_: ObservedLoss, key: LossKey) -> bool:
            return self._has_acceptable_value(key, first_dump) and is_unpersisted(key)

        def is_on_server(loss: ObservedLoss, key: LossKey) -> bool:
            has_request = self.records.get_record(key).request
            return bool(has_request) and _is_on_engram_server(loss, self.boot) and is_unpersisted(key)

        losses = self.log.exclude_records(losses, SuppressionReason.NEVER_PERSISTED, is_never_persisted)
        losses = self.log.exclude_records(losses, SuppressionReason.UNACKNOWLEDGED_CHANGE, is_unacknowledged)
        return self.log.exclude_records(losses, SuppressionReason.STORED_ON_ENGRAM_SERVER, is_on_server)

    def _exclude_reused_ids(self, losses: list[ObservedLoss], first_dump: Store) -> list[ObservedLoss]:
        """A runtime that numbers its nodes gives a new one the id of a node that an earlier boot never saved."""
        earlier_nodes = filter_nodes_by_id(self.views.memory.nodes, {loss.id for loss in losses})
        earlier_ids = set(iter_node_ids(earlier_nodes))
        reused = [loss for loss in losses if loss.kind == "changed" and loss.id in earlier_ids]
        others = [loss for loss in losses if loss.kind != "changed" or loss.id not in earlier_ids]
        return others + self._exclude_unrequired_records(reused, first_dump)

    def _has_acceptable_value(self, key: LossKey, store: Store) -> bool:
        """Return whether `key` is INDETERMINATE, and `store` has a value that it held since it was acknowledged."""
        acceptable_stores = self.records.get_record(key).acceptable_stores
        return any(key not in self.views.find_lost_keys(acceptable, store) for acceptable in acceptable_stores)

    def _exclude_unfetched_nodes(self, losses: list[ObservedLoss]) -> list[ObservedLoss]:
        fetched_nodes = _get_fetched_nodes(self.boot)
        if fetched_nodes is None:
            return losses

        def is_unfetched(loss: ObservedLoss) -> bool:
            was_fetched = loss.kind != "edge" and fetched_nodes.get(loss.id) == loss.node
            return not (was_fetched or self.find_request(loss))

        return self.log.exclude_losses(losses, SuppressionReason.NOT_FETCHED_FROM_ENGRAM_SERVER, is_unfetched)

    def _find_undone_removals(self, first_dump: Store) -> Iterator[ObservedLoss]:
        removals = [
            (request, record.removal)
            for _, request, record in self.records.iter_acknowledged_records()
            if record.removal and not record.acceptable_stores  # nothing has re-created it
        ]
        if not removals:
            return
        node_ids = {removal.node["id"] for _, removal in removals}
        returned = list_live_records(first_dump, node_ids)
        usage = self.boot.engram_usage
        if usage and usage.is_configured:
            returned &= list_live_records(usage.final_store, node_ids)
        for request, removal in removals:
            if identify_removed_record(removal) in returned:
                yield _build_reverted_loss(request, removal, FieldChange("its deletion", "was undone"))

    def _find_reverted_numbers(self, first_dump: Store) -> Iterator[ObservedLoss]:
        writes = {
            (key, field.path): (request, field)
            for key, request, record in self.records.iter_acknowledged_records()
            for field in record.numeric_changes
        }
        if not writes:
            return
        memories = (*self.views.unverified_memories, self.views.memory)
        changes = [change for memory in memories for change in self.views.find_changes(memory, first_dump, exact=True)]
        for change in changes:
            for field in filter(is_numeric_change, change.fields):
                request, write = writes.get((get_field_key(change, field), field.path), (None, None))
                if request and write and _is_reverted(write, field):
                    reverted = replace(field, description="was reverted", before=write.after)
                    yield _build_reverted_loss(request, change, reverted)


def _find_ids_created_after_load(boot: Boot) -> set[str]:
    dumped_intervals = (interval for interval in boot.intervals if interval.memory_dump and interval.memory_dump.store)
    first_dump_ns = next(dumped_intervals).dumped_at_ns
    return {event.id for event in boot.get_events(NodeCreated) if event.monotonic_ns >= first_dump_ns}


def _is_reverted(write: FieldChange, restart: FieldChange) -> bool:
    step = abs(write.after - write.before)
    is_near_old_value = abs(restart.after - write.before) < step * _MAX_REVERTED_DISTANCE
    return bool(is_near_old_value and abs(restart.after - restart.before) > step * _MIN_RESTART_DISTANCE)


def _build_reverted_loss(request: Route, original: Change, field: FieldChange) -> ObservedLoss:
    change = Change("edge" if original.edge else "changed", original.node, (field,), original.edge)
    return replace(ObservedLoss.from_change(change, "memory"), is_lost_on_restart=True, acknowledged_request=request)


def _is_on_engram_server(loss: ObservedLoss, boot: Boot) -> bool:
    """The server assigns its own ids, so a node's content is what shows that a write reached it."""
    if boot.engram_usage is None:
        return False
    server = boot.engram_usage.final_store
    if loss.change and loss.change.edge:
        ends = (loss.change.edge.source, loss.change.edge.target)
        return any((edge.source, edge.target) == ends for edge in server.edges)
    content = get_field_text(loss.node, "content")
    return any(get_field_text(node, "content") == content for node in server.nodes)


def _get_fetched_nodes(boot: Boot) -> dict[str, Node] | None:
    """Return the nodes that `boot` listed on the engram server, or None if its store is the local file."""
    usage = boot.engram_usage
    loads = boot.get_events(StoreLoaded)
    if usage is None or any(load.path == boot.store_path for load in loads):
        return None
    # A soul that was not pointed at the server, and loads a file that did not come from it, has missed its store.
    uses_server = usage.listed_nodes or usage.is_configured or (usage.has_requested_nodes and not loads)
    return usage.listed_nodes if uses_server else None
