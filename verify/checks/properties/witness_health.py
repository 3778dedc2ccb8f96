"""Check that the witnesses worked. A count of zero is trusted only from one that detected the control deletions."""

from collections.abc import Iterator

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.violations import Violation
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import NodeForgotten, NodesDropped
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, TerminationReason
from verify.datamodel.result import Finding, Witness
from verify.datamodel.runtime_conformance import PositiveControl
from verify.runtime.builtins import (
    CREATE_NODE_BUILTIN,
    FORGET_BUILTIN,
    GET_NODE_BUILTIN,
    LOAD_BUILTIN,
    NODE_COUNT_BUILTIN,
    SAVE_BUILTIN,
)

_ADD_LOG_REMEDY = (
    f"Add this to {FORGET_BUILTIN}, where the node has been found, then run `verify-soul-contract pin`. "
    "If the runtime logs deletions in another format, set [boot] forget_log.\n"
    'if (getenv("EG_DIAG")) fprintf(stderr, "[EG_DIAG] FORGET id=%s\\n", node->id);'
)
_FIX_BUILTINS_REMEDY = (
    f"The gate needs working {CREATE_NODE_BUILTIN}, {FORGET_BUILTIN}, {LOAD_BUILTIN} and {SAVE_BUILTIN} builtins."
)


def find_witness_violations(context: CheckContext) -> Iterator[Violation]:
    yield from find_control_violations(context)
    logged_ids = _collect_logged_ids(context)
    for evaluated_boot in context.iter_unrestricted_boots():
        yield from _find_coverage_gaps(evaluated_boot)
        yield from _find_log_disagreement(context, evaluated_boot, logged_ids)
        yield from _find_unidentified_loss(context, evaluated_boot)


def get_witness_coverage(evaluated_boot: EvaluatedBoot) -> dict[Witness, Coverage]:
    """Return the boot's coverage by witness, without two kinds of unknown coverage.

    One is a gap that the next boot compensated for. The other is due to an early exit, which is its own violation.
    """
    boot = evaluated_boot.boot
    coverage_by_witness = {}
    for witness, coverage in boot.coverage.items():
        is_compensated = witness in evaluated_boot.durability.compensated_witnesses
        is_due_to_exit = boot.has_exited_early and witness != "disk"
        if coverage.is_known or not (is_compensated or is_due_to_exit):
            coverage_by_witness[witness] = coverage
    return coverage_by_witness


def find_control_violations(context: CheckContext) -> Iterator[Violation]:
    """Yield a violation for each witness that missed a control deletion."""
    control = context.case.positive_control
    if control.error:
        message = f"The control deletion could not be made: {control.error}."
        yield _build_control_violation(FindingCode.WITNESS_NO_CONTROL, message, _FIX_BUILTINS_REMEDY)
        return
    control_ids = {node["id"] for node in control.nodes}
    if context.witness_calibration.log_format is None:
        message = "A control deletion did not appear in the EG_DIAG FORGET log."
        yield _build_control_violation(FindingCode.WITNESS_LOG_DEAD, message, _ADD_LOG_REMEDY)
    if not control_ids <= _collect_tapped_ids(control):
        remedy = f"The tap needs {GET_NODE_BUILTIN} or {NODE_COUNT_BUILTIN}, and a linker that honours --wrap."
        message = "The call tap did not record a control deletion."
        yield _build_control_violation(FindingCode.WITNESS_TAP_DEAD, message, remedy)
    if not _has_saved_control_deletions(control, control_ids, context.witness_calibration.uses_soft_delete):
        message = f"A control deletion did not appear in the store that {SAVE_BUILTIN} wrote."
        yield _build_control_violation(FindingCode.WITNESS_STORE_DEAD, message, _FIX_BUILTINS_REMEDY)


def _build_control_violation(code: FindingCode, message: str, remedy: str) -> Violation:
    return Violation("ordinary", "blind", Finding(code, message, remedy))


def _collect_tapped_ids(control: PositiveControl) -> set[str]:
    return {
        event.id
        for event in control.events
        if isinstance(event, NodeForgotten) and (event.node_json_before or event.has_node_count_decreased)
    }


def _has_saved_control_deletions(control: PositiveControl, control_ids: set[str], uses_soft_delete: bool) -> bool:
    if control.saved_ids_before is None or control.saved_ids_after is None:
        return False
    if not control_ids <= control.saved_ids_before:
        return False
    return uses_soft_delete or control_ids.isdisjoint(control.saved_ids_after)


def _collect_logged_ids(context: CheckContext) -> set[str]:
    """Return the ids whose deletion both the log and the tap recorded, in any boot."""
    logged_ids = set()
    for evaluated_boot in context.boots:
        for evaluation in evaluated_boot.evaluations:
            if "log" in evaluation.loss.witnesses and "tap" in evaluation.loss.witnesses:
                logged_ids.add(evaluation.loss.id)
    return logged_ids


def _find_coverage_gaps(evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot_names = (evaluated_boot.boot.name,)
    for witness, coverage in get_witness_coverage(evaluated_boot).items():
        if not coverage.truncated:
            continue
        reason = coverage.provenance
        if coverage.is_known:
            reason = f"only {coverage.returned:,} of {coverage.matched_before_limit:,} records were kept"
        message = f"The {witness} witness did not see all of a boot: {reason}."
        remedy = "Run with --keep DIR and read the boot's log."
        finding = Finding(FindingCode.WITNESS_BLIND, message, remedy, boots=boot_names)
        yield Violation(evaluated_boot.purpose, "blind", finding, (witness, coverage.is_known, coverage.returned))
    if evaluated_boot.durability.has_unverified_writes:
        message = "The soul did not start again, so whether its acknowledged writes were kept is not known."
        remedy = "Make it start on the home directory that it left."
        finding = Finding(FindingCode.WITNESS_BLIND, message, remedy, boots=boot_names)
        yield Violation(evaluated_boot.purpose, "blind", finding)


def _is_log_expected(boot: Boot) -> bool:
    """Return whether `boot` must log every deletion. An injected fault can interrupt the log."""
    return boot.start.eg_diag and boot.termination_reason is not TerminationReason.FAULT_INJECTED


def _find_log_disagreement(
    context: CheckContext, evaluated_boot: EvaluatedBoot, logged_ids: set[str]
) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    if context.witness_calibration.log_format is None or not _is_log_expected(boot):
        return
    for evaluation in evaluated_boot.evaluations:
        loss = evaluation.loss
        if "log" in loss.witnesses:
            continue
        # The release program has no tap, so another boot has to show that this deletion is normally logged.
        is_logged_elsewhere = boot.start.program == "release" and "disk" in loss.witnesses and loss.id in logged_ids
        if "tap" in loss.witnesses or is_logged_elsewhere:
            finding = Finding(
                FindingCode.WITNESS_DISAGREE,
                "The FORGET log missed a deletion that another witness saw, so its count cannot be trusted.",
                f"Make {FORGET_BUILTIN} log every deletion, and keep the soul from closing or redirecting that stream.",
                boots=(boot.name,),
            )
            yield Violation(evaluated_boot.purpose, "blind", finding)
            return


def _find_unidentified_loss(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    """Yield a violation if the node count decreased inside a builtin, and no witness identifies the removed nodes."""
    boot = evaluated_boot.boot
    history = evaluated_boot.durability.history
    # A watchdog may have ended the soul inside the builtin, before any save or dump.
    if context.is_aborted_by_watchdog(history):
        return
    if context.witness_calibration.uses_soft_delete or not _is_log_expected(boot):
        return
    drop = _find_first_drop(boot)
    if drop is None:
        return
    # A later boot may drop the same nodes again, if the first one never saved.
    if boot is not next(filter(_find_first_drop, history.boots), None):
        return
    losses = (evaluation.loss for evaluation in evaluated_boot.evaluations)
    if all("tap" in loss.witnesses for loss in losses if loss.kind == "deleted"):
        finding = Finding(
            FindingCode.WITNESS_UNNAMED_LOSS,
            f"{drop.builtin} removed nodes that neither the log nor the store shows, so they cannot be checked.",
            f"Make {drop.builtin} write a FORGET line for each node that it removes.",
            boots=(boot.name,),
            functions=drop.stack,
        )
        yield Violation(evaluated_boot.purpose, "blind", finding, drop.builtin)


def _find_first_drop(boot: Boot) -> NodesDropped | None:
    return next((event for event in boot.get_events(NodesDropped) if event.builtin != LOAD_BUILTIN), None)
