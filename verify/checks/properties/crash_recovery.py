"""Check that the soul starts again after an injected fault. A home that no boot can use has lost its memories."""

from collections.abc import Iterator

from verify.base.text import format_exit_status
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.policy import POLICY
from verify.checks.violations import Violation
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import History
from verify.datamodel.result import Finding

_REMEDY = (
    "Make each save atomic. At boot, recover from what an interrupted run leaves, such as a stale lock file or a "
    "partial last record."
)


def find_unbootable_homes(context: CheckContext) -> Iterator[Violation]:
    # The loss that damaged a home is the finding. That the soul then refuses to start is only its consequence.
    damaged_histories = {id(boot.durability.history) for boot in context.boots if _has_loss(boot)}
    for history in context.case.histories:
        if id(history) in damaged_histories:
            continue
        # Under the other purposes, the refusal itself blocks.
        is_refusal_allowed = POLICY[history.trial.purpose]["refusal"].severity == "correct"
        if is_refusal_allowed and _ends_unbootable(history) and context.has_run_normally(history):
            boot = history.boots[-1]
            outcome = format_exit_status(boot.exit_status) if boot.has_exited_early else "did not become ready"
            message = f"The next boot had no fault and was expected to start, but the soul {outcome}."
            finding = Finding(FindingCode.STORE_UNBOOTABLE, message, _REMEDY, boots=(boot.name,))
            yield Violation(history.trial.purpose, "unbootable", finding, detail=outcome)


def _has_loss(evaluated_boot: EvaluatedBoot) -> bool:
    return bool(evaluated_boot.disallowed_evaluations or evaluated_boot.durability.unreadable_dumps)


def _ends_unbootable(history: History) -> bool:
    """Return whether the last boot is fault-free, follows an injected fault, and did not start."""
    if not history.boots or history.boots[-1].is_ready or history.boots[-1].injected_fault_names:
        return False
    return any(boot.injected_fault_names for boot in history.boots)
