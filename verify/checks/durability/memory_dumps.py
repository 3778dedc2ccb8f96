"""Compare each memory dump of one boot with the one before it."""

from collections.abc import Sequence

from verify.checks.durability.acknowledged_writes import WriteTracker, is_acknowledged_interval
from verify.checks.durability.observed_losses import LossKey, ObservedLoss
from verify.checks.durability.restart import RestartCheck
from verify.checks.durability.store_views import add_missing_nodes
from verify.contract.model import Route
from verify.datamodel.events import NodeCreated
from verify.datamodel.history import Interval
from verify.runtime.nodes import Node
from verify.store.compare import Change
from verify.store.snapshot import Store


class MemoryDumpReader:
    """Reads the intervals of one boot in order, and updates the records' states as it goes."""

    def __init__(self, restart_check: RestartCheck, write_tracker: WriteTracker) -> None:
        self._restart_check = restart_check
        self._write_tracker = write_tracker
        self._boot = restart_check.boot
        self._views = restart_check.views
        self._undumped_creations: list[NodeCreated] = []
        self.memory: Store | None = None  # None until the first dump
        self.deferred_losses: list[ObservedLoss] = []
        self.reverted_writes: list[ObservedLoss] = []
        self.request_by_missing_key: dict[LossKey, Route | None] = {}  # for each loss of the first dump

    def read_interval(self, interval: Interval) -> list[ObservedLoss]:
        """Return what the dump that ends `interval` lacks."""
        creations = [event for event in interval.events if isinstance(event, NodeCreated) and event.id]
        self._undumped_creations += creations
        dump = interval.memory_dump.store if self._boot.is_ready and interval.memory_dump else None
        if dump is None:
            self._record_writes_without_dump(interval, creations)
            return []
        expected = add_missing_nodes(self.memory or self._views.memory, self._take_created_nodes(interval))
        changes = self._views.find_changes(expected, dump)
        if self.memory is None:
            losses = self._check_first_dump(_build_losses(changes, interval), dump)
        else:
            self._write_tracker.record_interval(interval, self.memory, dump, changes)
            losses = _build_losses(changes, interval)
        self.memory = dump
        return losses

    def _take_created_nodes(self, interval: Interval) -> list[Node]:
        """Return the nodes that the tap saw created before the dump that ends `interval`."""
        nodes: list[Node] = []
        later_creations = []
        for event in self._undumped_creations:
            if event.monotonic_ns >= interval.dumped_at_ns:
                later_creations.append(event)
            elif event.monotonic_ns > self._boot.ready_at_ns:
                nodes.append({"id": event.id, "content": event.content})
            else:  # a node created during start-up may be filled in afterwards
                nodes.append({"id": event.id})
        self._undumped_creations = later_creations
        return nodes

    def _check_first_dump(self, differences: list[ObservedLoss], dump: Store) -> list[ObservedLoss]:
        check = self._restart_check
        losses, self.deferred_losses = check.select_required_losses(differences, dump)
        self.reverted_writes = check.find_reverted_writes(dump)
        self.request_by_missing_key = {loss.key: check.find_request(loss) for loss in losses}
        if not self._boot.injected_fault_names:
            disk = self._views.disk
            check.records.reset_after_clean_load(lambda key: key in self._views.find_lost_keys(disk, dump))
        return losses

    def _record_writes_without_dump(self, interval: Interval, creations: Sequence[NodeCreated]) -> None:
        """If the soul answered and then died of an injected fault, only the tap saw what the request created."""
        if self.memory and self._boot.injected_fault_names and is_acknowledged_interval(interval):
            before = self.memory
            self.memory = add_missing_nodes(before, [{"id": event.id, "content": event.content} for event in creations])
            self._write_tracker.record_interval(interval, before, self.memory, ())


def _build_losses(changes: Sequence[Change], interval: Interval) -> list[ObservedLoss]:
    return [ObservedLoss.from_change(change, "memory", interval.end_time) for change in changes]
