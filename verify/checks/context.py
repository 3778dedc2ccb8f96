"""Every boot of a case with its evaluated losses, and the facts about the case that several checks share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from typing import Self

from verify.checks.durability.boot_durability import EvaluatedBoot as EvaluatedBoot
from verify.checks.durability.boot_suppressions import CaseFacts
from verify.checks.durability.calibration import Release, Releases
from verify.checks.durability.model import evaluate_history
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.reporting.redaction import Redactor
from verify.checks.suppressions import Suppression, SuppressionLog
from verify.datamodel.case import Case
from verify.datamodel.events import NodeForgotten
from verify.datamodel.history import Boot, History
from verify.datamodel.result import Loss
from verify.datamodel.trial import InitialState, Trial
from verify.runtime.nodes import filter_nodes_by_id, get_field_text, get_node_type, iter_node_ids


class CheckContext:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.contract = case.subject.contract
        self.release = Release.from_case(case)
        self.witness_calibration = self.release.calibration
        self.redactor = Redactor(case)
        self.redaction_indexes: dict[str, int] = {}  # a number for each text that a replay scenario omits
        self.history_by_boot_name = {boot.name: history for history in case.histories for boot in history.boots}
        self.retried_trial_names = {history.trial.retry_of for history in case.histories} - {""}
        self.internal_errors: list[Exception] = []
        self._runtime_logs: list[SuppressionLog] = []
        self._deletes_own_nodes_by_setting: dict[tuple[str, str | None], bool] = {}
        # A boot without a probe cannot see that the soul left it, so one boot that can see it decides for all.
        detach_reasons = (boot.probe_detach_reason for history in case.histories for boot in history.boots)
        self.probe_detach_reason = next(filter(None, detach_reasons), None)

    @cached_property
    def boots(self) -> list[EvaluatedBoot]:
        """An internal error in one history is recorded, so that it does not hide a violation in another."""
        evaluated_boots = []
        for history in self.case.histories:
            with self.record_internal_errors():
                evaluated_boots += self.evaluate_history(history, Releases(self.release))
        return evaluated_boots

    @contextmanager
    def record_internal_errors(self) -> Iterator[None]:
        """Add an exception to `internal_errors`, where it keeps the case from passing, instead of raising it."""
        try:
            yield
        except Exception as error:
            self.internal_errors.append(error)

    def evaluate_history(self, history: History, releases: Releases) -> list[EvaluatedBoot]:
        case_facts = CaseFacts(self.is_restricted_by_sandbox(history), partial(self._deletes_own_nodes, history.trial))
        return evaluate_history(history, releases, case_facts)

    def restrict_to_boots(self, evaluated_boots: Sequence[EvaluatedBoot]) -> Self:
        restricted = copy(self)
        restricted.boots = list(evaluated_boots)
        return restricted

    def create_suppression_log(self, source: str) -> SuppressionLog:
        """Return a log for differences that belong to no boot."""
        self._runtime_logs.append(SuppressionLog(source))
        return self._runtime_logs[-1]

    def list_suppressions(self) -> list[Suppression]:
        logs = [evaluated_boot.durability.suppression_log for evaluated_boot in self.boots] + self._runtime_logs
        return [suppression for log in logs for suppression in log.list_suppressions()]

    def is_restricted_by_sandbox(self, history: History) -> bool:
        """Return whether a limit of the gate affected `history`. Its consequences are no evidence against the soul."""
        return bool(self.probe_detach_reason) or any(boot.sandbox_denials for boot in history.boots)

    @cached_property
    def watchdog_exit_statuses(self) -> set[int | None]:
        """The exit statuses in each trial whose retry, with no late tick, did not exit early."""
        histories = self.case.histories
        names = {
            history.trial.retry_of for history in histories if not any(boot.has_exited_early for boot in history.boots)
        }
        boots = [boot for history in histories if history.trial.name in names for boot in history.boots]
        return {boot.exit_status for boot in boots if boot.has_exited_voluntarily}

    def is_watchdog_exit(self, boot: Boot) -> bool:
        """A coalesced tick can trigger a watchdog. So can a memory dump, a suspended call or a busy machine."""
        if not boot.has_exited_voluntarily:
            return False
        if boot.tick_delay_seconds:
            return True
        has_watchdog_status = boot.exit_status in self.watchdog_exit_statuses
        return boot.is_ready and has_watchdog_status and not boot.is_terminated_by_exploration

    def is_aborted_by_watchdog(self, history: History) -> bool:
        """Return whether the virtual clock ended `history`. Its losses count; its exit status and replies do not."""
        return history.trial.name in self.retried_trial_names or any(map(self.is_watchdog_exit, history.boots))

    def has_run_normally(self, history: History) -> bool:
        return not (self.is_restricted_by_sandbox(history) or self.is_aborted_by_watchdog(history))

    def iter_unrestricted_boots(self) -> Iterator[EvaluatedBoot]:
        return (boot for boot in self.boots if not self.is_restricted_by_sandbox(boot.durability.history))

    def build_loss_record(self, loss: ObservedLoss, initial_state: InitialState) -> Loss:
        """Return `loss` as the report shows it, with private text redacted."""
        is_canary = loss.id in initial_state.canary_ids
        label = node_type = None
        if loss.is_identified:
            label = self.redactor.redact_label(loss.node, is_canary)
            node_type = self.redactor.redact_name(get_node_type(loss.node))
        detail = loss.change.detail if loss.change else ""
        if loss.enclosing_builtins:
            detail = f"inside {loss.enclosing_builtins}"
        return Loss(
            id=loss.id,
            kind="changed" if loss.kind == "table" else loss.kind,
            label=label,
            node_type=node_type,
            witnesses=loss.witnesses,
            stack=loss.stack,
            detail=detail,
            canary=is_canary,
            content=get_field_text(loss.node, "content") if self.case.show_content else None,
        )

    def _deletes_own_nodes(self, trial: Trial) -> bool:
        setting = _get_setting(trial)
        if setting not in self._deletes_own_nodes_by_setting:
            histories = [history for history in self.case.histories if _get_setting(history.trial) == setting]
            boots = [boot for history in histories for boot in history.boots if "tap" in boot.coverage]
            self._deletes_own_nodes_by_setting[setting] = any(map(_has_deleted_own_node, boots))
        return self._deletes_own_nodes_by_setting[setting]


def _get_setting(trial: Trial) -> tuple[str, str | None]:
    return trial.initial_state.name, trial.profile.name if trial.profile else None


def _has_deleted_own_node(boot: Boot) -> bool:
    created_ids = {node["id"] for node in boot.created_nodes}
    if any(event.id in created_ids for event in boot.get_events(NodeForgotten)):
        return True
    return bool(boot.dumps) and set(iter_node_ids(filter_nodes_by_id(boot.dumps[-1].nodes, created_ids))) != created_ids
