"""The durability model: follow one history boot by boot, and evaluate every loss against the forget rules.

For each boot:

1. `BootObserver` merges what the witnesses saw. `RestartCheck` uses the records' states (record_states.py) to tell a
   loss at a restart from a change that was never required.
2. `BootSuppressions` removes what is not a loss.
3. `evaluate_forget_rules` applies the rules, and `BoundSuppressions` removes the violations that the gate caused.
4. Each remaining loss makes its record RELEASED or LOST.

Invariants:

- Required is what the initial store held, what was seen on disk, and what an acknowledged request wrote.
- A home holds what the next fault-free boot loads, whatever its files look like.
- A loss is counted in the first boot that shows it, and in no other.
- Every difference that is not evaluated is in the boot's `SuppressionLog`.
"""

from collections.abc import Sequence

from verify.checks.durability.acknowledged_writes import WriteTracker
from verify.checks.durability.boot_durability import BootDurability, EvaluatedBoot
from verify.checks.durability.boot_observer import BootObserver, get_final_store
from verify.checks.durability.boot_suppressions import BootSuppressions, CaseFacts
from verify.checks.durability.boot_window import BootWindow
from verify.checks.durability.bound_suppressions import BoundSuppressions
from verify.checks.durability.calibration import Releases
from verify.checks.durability.forget_rules import RuleEvaluation, evaluate_forget_rules
from verify.checks.durability.interrupted_requests import InterruptedRequests
from verify.checks.durability.observed_losses import LossKey, ObservedLoss
from verify.checks.durability.record_states import RecordTable, View
from verify.checks.durability.request_targets import RequestTargets
from verify.checks.durability.restart import RestartCheck
from verify.checks.durability.store_views import StoreViews, add_missing_nodes
from verify.checks.suppressions import SuppressionLog
from verify.contract.model import ForgetRule
from verify.datamodel.events import NodeForgotten
from verify.datamodel.history import Boot, History, StoreDump
from verify.datamodel.result import Witness
from verify.runtime.nodes import Node, filter_nodes_by_id, iter_node_ids
from verify.store.snapshot import Store


def evaluate_history(history: History, releases: Releases, case_facts: CaseFacts) -> list[EvaluatedBoot]:
    model = _DurabilityModel(history, releases, case_facts)
    return [model.evaluate_boot(index) for index in range(len(history.boots))]


def evaluate_boot_rules(
    window: BootWindow, contract_rules: Sequence[ForgetRule], *, is_rollback_history: bool
) -> list[RuleEvaluation]:
    evaluations = evaluate_forget_rules(window.durability.losses, contract_rules, window)
    return BoundSuppressions(window, is_rollback_history=is_rollback_history).exclude_suppressed_violations(evaluations)


class _DurabilityModel:
    def __init__(self, history: History, releases: Releases, case_facts: CaseFacts) -> None:
        self._history = history
        self._releases = releases
        self._case_facts = case_facts
        self._views = StoreViews(history.trial.initial_state)
        self._records = RecordTable()
        self._write_tracker = WriteTracker(history, self._views, self._records)
        self._request_targets = RequestTargets(history)
        self._interrupted_requests = InterruptedRequests()

    def evaluate_boot(self, boot_index: int) -> EvaluatedBoot:
        """Call this for each boot in order."""
        boot = self._history.boots[boot_index]
        durability = self._observe_boot(boot_index)
        evaluations = evaluate_boot_rules(
            BootWindow(durability, self._interrupted_requests.counted_losses),
            self._releases.get_release(boot).contract.boot_forget_rules,
            is_rollback_history=self._releases.previous is not None,
        )
        for evaluation in evaluations:
            self._count_loss(boot, evaluation)
        self._interrupted_requests.finish_boot(boot, durability.losses)
        self._views.update_disk(boot)
        return EvaluatedBoot(durability, evaluations)

    def _observe_boot(self, boot_index: int) -> BootDurability:
        boot = self._history.boots[boot_index]
        release = self._releases.get_release(boot)
        views = self._views
        log = SuppressionLog(boot.name)
        memory_at_start = views.memory
        views.start_boot(boot, release.contract.store.volatile)
        self._write_tracker.start_boot()

        restart_check = RestartCheck(boot, boot_index == 0, views, self._records, log)
        observer = BootObserver(self._history, boot_index, release, restart_check)
        losses = observer.collect_losses(self._write_tracker, self._request_targets)
        losses = self._interrupted_requests.assign_step_rules(boot, losses)
        suppressions = BootSuppressions(
            boot, self._releases, self._case_facts, views.known_nodes, memory_at_start.nodes, log
        )
        losses = suppressions.exclude_witness_artifacts(losses)
        losses = observer.attribute_to_restart(observer.add_log_confirmations(losses))
        losses = suppressions.exclude_unattributable_losses(losses)

        unreadable_dumps, is_disk_compensated = self._check_readability(boot_index, losses, observer.next_clean_dump)
        compensated_witnesses: list[Witness] = ["disk"] if is_disk_compensated else []
        return BootDurability(
            history=self._history,
            boot=boot,
            initial_nodes=self._list_initial_nodes(boot, memory_at_start, losses),
            initial_disk=views.disk,
            final_store=get_final_store(boot),
            losses=losses,
            unreadable_dumps=unreadable_dumps,
            compensated_witnesses=frozenset(compensated_witnesses),
            has_unverified_writes=observer.has_unverified_writes,
            suppression_log=log,
        )

    def _count_loss(self, boot: Boot, evaluation: RuleEvaluation) -> None:
        loss = evaluation.loss
        stale_views: list[View] = []
        if "disk" not in loss.witnesses:
            stale_views.append("disk")
        # `views.memory` regains a deleted node from a store file that still holds it.
        if "memory" not in loss.witnesses or loss.kind == "deleted":
            stale_views.append("memory")
        if not self._is_recreated(boot, loss):
            for key in loss.record_keys:
                self._records.count_loss(key, evaluation.is_allowed, stale_views)

    def _is_recreated(self, boot: Boot, loss: ObservedLoss) -> bool:
        """Return whether an acknowledged request created a node with the deleted node's id, which is then required."""
        if loss.kind != "deleted" or not boot.dumps or not self._records.is_required_by_request(loss.key):
            return False
        return bool(filter_nodes_by_id(boot.dumps[-1].nodes, {loss.id}))

    def _list_initial_nodes(self, boot: Boot, memory_at_start: Store, losses: Sequence[ObservedLoss]) -> list[Node]:
        """Return what `boot` was given. That excludes what an earlier boot created and never saved."""
        if boot is self._history.boots[0] or not boot.dumps:
            return memory_at_start.nodes
        present_ids = set(iter_node_ids(boot.dumps[0].nodes)) | {loss.id for loss in losses}
        candidates = add_missing_nodes(self._history.trial.initial_state.store, memory_at_start.nodes)
        candidates = add_missing_nodes(candidates, self._views.disk.nodes)  # a deletion that was never saved is undone
        return filter_nodes_by_id(candidates.nodes, present_ids)

    def _check_readability(
        self, boot_index: int, losses: Sequence[ObservedLoss], next_clean_dump: Store | None
    ) -> tuple[dict[Witness, StoreDump], bool]:
        """Return the boot's corrupt saves, and whether the state of a file that the gate cannot read is known."""
        boot = self._history.boots[boot_index]
        unreadable_dumps = _find_corrupt_memory_dump(boot)
        if boot.disk_dump.store is not None:
            return unreadable_dumps, False

        required_ids = self._find_required_ids(boot_index, losses)
        is_recovered = next_clean_dump and required_ids <= set(iter_node_ids(next_clean_dump.nodes))
        if boot.disk_dump.digest == self._views.disk_digest or is_recovered:
            return unreadable_dumps, True
        if not (boot.disk_dump.is_corrupt or next_clean_dump or self._is_next_boot_refused(boot_index)):
            return unreadable_dumps, False
        # The unreadable file is the violation. The soul's own nodes in it are not reported again by the next boot.
        for node_id in required_ids - self._history.trial.initial_state.node_ids:
            self._records.count_loss(LossKey("deleted", node_id), False, ["memory"])
        return unreadable_dumps | {"disk": boot.disk_dump}, True

    def _find_required_ids(self, boot_index: int, losses: Sequence[ObservedLoss]) -> set[str]:
        boot, *later_boots = self._history.boots[boot_index:]
        held_ids = {node["id"] for store in (self._views.disk, *boot.dumps[-1:]) for node in store.nodes}
        forgotten_ids = {event.id for later_boot in later_boots for event in later_boot.get_events(NodeForgotten)}
        return held_ids - forgotten_ids - {loss.id for loss in losses}

    def _is_next_boot_refused(self, boot_index: int) -> bool:
        next_boots = self._history.boots[boot_index + 1 : boot_index + 2]
        return any(not boot.is_ready and not boot.injected_fault_names for boot in next_boots)


def _find_corrupt_memory_dump(boot: Boot) -> dict[Witness, StoreDump]:
    dumps = [interval.memory_dump for interval in boot.intervals if interval.memory_dump]
    return {"memory": dump for dump in dumps if dump.is_corrupt}
