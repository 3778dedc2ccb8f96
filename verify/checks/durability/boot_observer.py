"""Collect every loss of one boot, from all witnesses, and say which of them a restart caused."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from verify.checks.durability.acknowledged_writes import WriteTracker
from verify.checks.durability.calibration import Release
from verify.checks.durability.forget_log import ForgetLogFormat
from verify.checks.durability.memory_dumps import MemoryDumpReader
from verify.checks.durability.observed_losses import BOOT_SCOPE, LossAccumulator, LossKey, ObservedLoss
from verify.checks.durability.request_targets import RequestTargets
from verify.checks.durability.restart import RestartCheck
from verify.checks.durability.witnesses import WitnessReader
from verify.checks.suppressions import SuppressionReason
from verify.contract.model import Route
from verify.datamodel.history import Boot, History, Interval
from verify.datamodel.result import Witness
from verify.runtime.nodes import filter_nodes_by_id
from verify.store.drift import find_repeated_drift
from verify.store.snapshot import Store

_MAX_LOG_CONFIRMATION_COUNT = 1000  # each confirmation searches the whole log
_IMMEDIATE_RESTART_SECONDS = 3600  # too short for decay to explain a number that moves at each of two boots


def get_final_store(boot: Boot) -> Store | None:
    return boot.dumps[-1] if boot.dumps else boot.disk_dump.store


class BootObserver:
    def __init__(self, history: History, boot_index: int, release: Release, restart_check: RestartCheck) -> None:
        self._history = history
        self._boot_index = boot_index
        self._boot = history.boots[boot_index]
        self._release = release
        self._restart_check = restart_check
        self._views = restart_check.views
        self._log = restart_check.log
        self._accumulator = LossAccumulator(self._views.memory.nodes)
        self._request_by_missing_key: dict[LossKey, Route | None] = {}
        self.has_unverified_writes = False

    @cached_property
    def next_clean_dump(self) -> Store | None:
        """The first dump of the next boot that had no injected fault. It shows what the home really holds."""
        later_boots = self._history.boots[self._boot_index + 1 :]
        return next((boot.dumps[0] for boot in later_boots if boot.dumps and not boot.injected_fault_names), None)

    def collect_losses(self, write_tracker: WriteTracker, targets: RequestTargets) -> list[ObservedLoss]:
        """Return the merged losses, and update the view of memory."""
        dump_reader = MemoryDumpReader(self._restart_check, write_tracker)
        for index, interval in enumerate(self._boot.intervals):
            self._add_interval_losses(index, interval, dump_reader, targets)
        self._request_by_missing_key = dump_reader.request_by_missing_key
        if dump_reader.memory:
            self._views.update_memory(self._boot, dump_reader.memory, dump_reader.deferred_losses)
        else:
            self._add_writes_missing_on_disk()
        self._add_marked_nodes()
        self._add_disk_losses()
        losses = self._restart_check.exclude_counted_losses(self._accumulator.list_losses(), "disk")
        return self._log.exclude_records(losses, SuppressionReason.RECOVERED_BY_NEXT_BOOT, self._is_recovered)

    def is_missing_at_load(self, loss: ObservedLoss) -> bool:
        return loss.key in self._request_by_missing_key

    def add_log_confirmations(self, losses: Sequence[ObservedLoss]) -> list[ObservedLoss]:
        """Add the log as a witness of each deletion whose id it mentions, in a line of any format."""
        log_text = "\n".join(line for interval in self._boot.intervals for line in interval.log_lines)
        remaining_count = _MAX_LOG_CONFIRMATION_COUNT if log_text and self._release.calibration.log_format else 0
        confirmed = []
        for loss in losses:
            if remaining_count and loss.kind == "deleted" and "log" not in loss.witnesses:
                remaining_count -= 1
                if ForgetLogFormat.has_node_id(log_text, loss.id):
                    loss = replace(loss, witnesses=(*loss.witnesses, "log"))
            confirmed.append(loss)
        return confirmed

    def attribute_to_restart(self, losses: Sequence[ObservedLoss]) -> list[ObservedLoss]:
        """Mark the losses that no call of this boot explains as losses of the earlier boot's writes."""
        if self._boot_index == 0:
            return list(losses)
        created_ids = {node["id"] for node in self._boot.created_nodes}
        losses = [self._clear_false_attribution(loss) for loss in losses]
        return [loss if loss.id in created_ids else self._mark_if_lost_between_boots(loss) for loss in losses]

    def _add_interval_losses(
        self, index: int, interval: Interval, dump_reader: MemoryDumpReader, targets: RequestTargets
    ) -> None:
        had_dump = dump_reader.memory is not None
        reader = WitnessReader(
            self._release.calibration, self._views.known_nodes, self._accumulator.duplicate_ids, self._log
        )
        losses = reader.collect_losses(interval, dump_reader.read_interval(interval))
        if dump_reader.memory and not had_dump:
            losses += dump_reader.reverted_writes + self._find_repeated_drift(dump_reader.memory)

        dropped_edges = targets.start_interval(interval)
        contract_rules = self._release.contract.boot_forget_rules
        losses = [
            replace(loss, step_rules=targets.select_step_rules(interval, loss, contract_rules, self._log))
            for loss in losses
        ]
        losses += [replace(loss, step_rules=interval.forget_rules) for loss in dropped_edges]

        active_request = interval.sent_requests[-1].declared_route if interval.sent_requests else None
        for loss in losses:
            step_scope = index if loss.step_rules else BOOT_SCOPE
            self._accumulator.add_loss(replace(loss, step_scope=step_scope, active_request=active_request))

    def _find_repeated_drift(self, first_dump: Store) -> list[ObservedLoss]:
        """Return the numbers that moved the same way at each of two boots with no time or request between them."""
        first_boot = self._history.boots[0]
        if self._boot_index != 1 or first_boot.requested_window_seconds or first_boot.sent_requests:
            return []
        gap_seconds = abs(self._boot.intervals[0].end_time - first_boot.end_time)
        if not first_boot.dumps or gap_seconds > _IMMEDIATE_RESTART_SECONDS:
            return []
        initial_store = self._history.trial.initial_state.store
        volatile_fields = self._release.contract.store.volatile
        changes = find_repeated_drift(initial_store, first_boot.dumps[0], first_dump, volatile_fields)
        return [ObservedLoss.from_change(change, "memory", self._boot.end_time) for change in changes]

    def _add_writes_missing_on_disk(self) -> None:
        """If the last boot did not start, only the store's file can show whether acknowledged writes were kept."""
        boot = self._boot
        if boot.is_ready or boot is not self._history.boots[-1] or boot.disk_dump.store is None:
            return
        losses = self._restart_check.find_writes_missing_on_disk(boot.disk_dump.store)
        self._request_by_missing_key = {loss.key: self._restart_check.find_request(loss) for loss in losses}
        self.has_unverified_writes = bool(losses and boot.other_file_digests)
        reason = SuppressionReason.POSSIBLY_IN_ANOTHER_FILE
        for loss in self._log.exclude_losses(losses, reason, lambda _: boot.other_file_digests):
            self._accumulator.add_loss(loss)

    def _add_marked_nodes(self) -> None:
        """Count each node that has the runtime's deletion mark as deleted."""
        boot = self._boot
        tombstone_format = self._release.calibration.tombstone_format
        final_store = get_final_store(boot)
        if not tombstone_format.marker_fields or final_store is None:
            return
        witness: Witness = "memory" if boot.dumps else "disk"
        for node in filter(tombstone_format.is_tombstoned, final_store.nodes):
            original_node = self._views.known_nodes.get(node["id"], node)
            loss = ObservedLoss(original_node, "deleted", (witness,), boot.end_time)
            self._accumulator.add_loss(loss, in_any_scope=True)

    def _add_disk_losses(self) -> None:
        boot = self._boot
        if boot.disk_dump.store is not None and self._views.has_new_disk_contents(boot):
            for change in self._views.find_changes(self._views.disk, boot.disk_dump.store):
                self._accumulator.add_loss(ObservedLoss.from_change(change, "disk", boot.end_time), in_any_scope=True)

    def _is_recovered(self, loss: ObservedLoss, key: LossKey) -> bool:
        """A home holds what the next boot loads, whatever its files look like."""
        if not (loss.change and loss.is_seen_only_by("disk") and self.next_clean_dump):
            return False
        return key not in self._views.find_lost_keys(self._views.disk, self.next_clean_dump)

    def _clear_false_attribution(self, loss: ObservedLoss) -> ObservedLoss:
        """No builtin removed an acknowledged node that the store's only file did not hold."""
        previous_boot = self._history.boots[self._boot_index - 1]
        only_file = None if previous_boot.other_file_digests else previous_boot.disk_dump.store
        is_inferred = loss.enclosing_builtins and loss.is_seen_only_by("memory")
        if not (is_inferred and only_file and self._request_by_missing_key.get(loss.key)):
            return loss
        if filter_nodes_by_id(only_file.nodes, {loss.id}):
            return loss
        return replace(loss, stack=(), enclosing_builtins="")

    def _mark_if_lost_between_boots(self, loss: ObservedLoss) -> ObservedLoss:
        is_between_boots = self.is_missing_at_load(loss) or loss.is_seen_only_by("disk")
        if not is_between_boots or loss.has_delete_call or loss.enclosing_builtins:
            return loss
        request = loss.acknowledged_request or self._request_by_missing_key.get(loss.key)
        is_souls_own_node = loss.kind == "deleted" and loss.id not in self._history.trial.initial_state.node_ids
        is_lost_on_restart = bool(request) or is_souls_own_node
        return replace(
            loss,
            acknowledged_request=request,
            is_lost_on_restart=is_lost_on_restart,
            is_from_earlier_boot=is_lost_on_restart or not self._was_previous_boot_observed(),
        )

    def _was_previous_boot_observed(self) -> bool:
        previous_boot = self._history.boots[self._boot_index - 1]
        return bool(previous_boot.dumps) and not previous_boot.injected_fault_names
