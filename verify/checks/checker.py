"""The checker: a pure function from the recorded histories of a case to the report's checks.

    History -> observed losses -> durability model -> suppressions -> rules -> violations
            -> policy -> accepts -> deduplication -> findings

Every check sees every history and says only what is wrong there. The policy alone says what that means. An internal
error in one check is INCONCLUSIVE, and does not hide what the others found.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from verify.base.text import format_exit_status
from verify.checks.accept import ACCEPTED_SUMMARY, accept_finding, apply_accept_entries
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.deduplication import deduplicate_findings
from verify.checks.durability.loss_violations import find_loss_violations
from verify.checks.internal_errors import build_internal_error_check
from verify.checks.preflight.build import check_build
from verify.checks.properties.boot_lifecycle import find_boot_violations
from verify.checks.properties.crash_recovery import find_unbootable_homes
from verify.checks.properties.delete_sites import build_site_records, check_audit
from verify.checks.properties.file_integrity import find_file_integrity_violations
from verify.checks.properties.fsync_ordering import find_fsync_violations
from verify.checks.properties.refused_calls import find_refused_call_violations
from verify.checks.properties.routes import find_route_violations
from verify.checks.properties.runtime_conformance import find_runtime_violations
from verify.checks.properties.sanitizers import find_sanitizer_violations
from verify.checks.properties.scenarios import find_step_violations
from verify.checks.properties.services import find_service_violations
from verify.checks.properties.stored_text import find_stored_text_violations
from verify.checks.properties.witness_health import find_witness_violations
from verify.checks.reporting.exploration_coverage import build_call_records, build_route_records, find_unexercised_calls
from verify.checks.reporting.pass_summaries import build_pass_summaries
from verify.checks.reporting.reproduction import find_injection_violations
from verify.checks.reporting.scope import describe_scope
from verify.checks.resolution import resolve_violations
from verify.checks.suppressions import Suppression
from verify.checks.violations import Violation
from verify.datamodel.case import Case
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import (
    BootRecord,
    CallRecord,
    Check,
    Deletion,
    Finding,
    PreviousRelease,
    RouteRecord,
    SiteRecord,
    SuppressionCount,
    build_check,
    build_skipped_check,
)
lazy from verify.checks.reporting.release_comparison import compare_releases
lazy from verify.checks.rollback.analysis import RollbackAnalysis

_VIOLATION_FINDERS: tuple[Callable[[CheckContext], Iterable[Violation]], ...] = (
    find_boot_violations,
    find_sanitizer_violations,
    find_route_violations,
    find_step_violations,
    find_stored_text_violations,
    find_loss_violations,
    find_file_integrity_violations,
    find_unbootable_homes,
    find_runtime_violations,
    find_witness_violations,
    find_service_violations,
    find_fsync_violations,
    find_injection_violations,
    find_refused_call_violations,
)


class CheckerResult(Struct, frozen=True):
    checks: tuple[Check, ...]
    scope: tuple[str, ...] = ()
    sites: tuple[SiteRecord, ...] = ()
    boots: tuple[BootRecord, ...] = ()
    previous: PreviousRelease | None = None
    routes: tuple[RouteRecord, ...] = ()
    calls: tuple[CallRecord, ...] = ()
    suppressions: tuple[Suppression, ...] = ()
    runtime_codes_by_snapshot: dict[str, tuple[str, ...]] = {}  # of the findings that no boot showed
    internal_errors: tuple[Exception, ...] = ()

    def count_suppressions(self) -> tuple[SuppressionCount, ...]:
        counts = Counter(suppression.reason.value for suppression in self.suppressions)
        return tuple(SuppressionCount(reason, count) for reason, count in sorted(counts.items()))


def check_case(case: Case) -> CheckerResult:
    context = CheckContext(case)
    violations = _find_violations(context)
    rollback = None
    if case.previous:
        with context.record_internal_errors():
            rollback = RollbackAnalysis(context, case.previous)
            violations += rollback.violations
    findings_by_check_id = resolve_violations(context, violations)

    # If the summaries cannot be built, the findings are still reported.
    checks = [build_check(name, "", [], findings, case.is_strict) for name, findings in findings_by_check_id.items()]
    result = CheckerResult(tuple(checks))
    with context.record_internal_errors():
        result = _build_result(context, rollback, findings_by_check_id)
    if context.internal_errors:
        result = replace(result, checks=(*result.checks, build_internal_error_check(context.internal_errors)))
    return replace(
        result,
        runtime_codes_by_snapshot=_list_runtime_codes(violations),
        internal_errors=tuple(context.internal_errors),
    )


def collect_findings(context: CheckContext) -> dict[str, list[Finding]]:
    """Return the findings of `context` by check id, without summaries. Raise the first internal error."""
    violations = _find_violations(context)
    if context.internal_errors:
        raise context.internal_errors[0]
    return resolve_violations(context, violations)


def build_boot_record(context: CheckContext, evaluated_boot: EvaluatedBoot) -> BootRecord:
    boot = evaluated_boot.boot
    final_store = evaluated_boot.durability.final_store
    connections = {
        f"{attempt.address} ({'answered' if attempt.is_answered else 'unanswered'})"
        for attempt in boot.connection_attempts
        if attempt.address.port or not attempt.is_answered
    }
    return BootRecord(
        name=boot.name,
        program=boot.start.program,
        eg_diag=boot.start.eg_diag,
        ending=format_exit_status(boot.exit_status),
        seconds=round(boot.duration_seconds, 3),
        window_seconds=round(float(boot.covered_window_seconds), 3),
        nodes_before=len(evaluated_boot.durability.initial_nodes),
        nodes_after=None if final_store is None else len(final_store.nodes),
        witnesses=tuple(witness for witness, coverage in boot.coverage.items() if coverage.is_known),
        deletions=_list_deletions(context, evaluated_boot),
        diagnostics=tuple(context.redactor.redact_output(line, keep_numbers=True) for line in boot.diagnostics),
        connections=tuple(sorted(connections)),
        output=boot.output if context.case.show_content else "",
    )


def _find_violations(context: CheckContext) -> list[Violation]:
    violations = []
    for find_violations in _VIOLATION_FINDERS:
        with context.record_internal_errors():
            for violation in find_violations(context):
                violations.append(violation)  # one by one, so that those before an error are kept
    return violations


def _build_result(
    context: CheckContext, rollback: RollbackAnalysis | None, findings_by_check_id: dict[str, list[Finding]]
) -> CheckerResult:
    subject = context.case.subject
    sites = build_site_records(subject.audit, [item.boot for item in context.boots], subject.function_names)
    checks = _build_checks(context, rollback, findings_by_check_id, sites)
    evaluated_boots = list(context.boots)
    suppressions = context.list_suppressions()
    if rollback:
        evaluated_boots += [item for boots in rollback.boots_by_purpose.values() for item in boots]
        suppressions += rollback.list_suppressions()
    return CheckerResult(
        checks=tuple(checks),
        scope=tuple(describe_scope(context, checks)),
        sites=sites,
        boots=tuple(build_boot_record(context, evaluated_boot) for evaluated_boot in evaluated_boots),
        previous=compare_releases(rollback) if rollback else None,
        routes=build_route_records(context),
        calls=build_call_records(context),
        suppressions=tuple(suppressions),
    )


def _build_checks(
    context: CheckContext,
    rollback: RollbackAnalysis | None,
    findings_by_check_id: dict[str, list[Finding]],
    sites: tuple[SiteRecord, ...],
) -> list[Check]:
    case = context.case
    subject = case.subject
    remaining_findings = dict(findings_by_check_id)
    if rollback:
        untested = [
            accept_finding(finding, "rollback", subject.contract.accept, case.today)
            for finding in rollback.untested_findings
        ]
        remaining_findings["rollback"] = [*remaining_findings.get("rollback", ()), *deduplicate_findings(untested)]

    checks = [check_build(subject.build, [evaluated_boot.boot for evaluated_boot in context.boots])]
    checks[0] = apply_accept_entries(checks[0], subject.contract.accept, case.today, case.is_strict)
    for check_id, summary, coverage in build_pass_summaries(context, rollback):
        if check_id == "hazards":
            checks.append(_build_audit_check(context, sites))
        checks.append(_build_check(check_id, summary, coverage, remaining_findings.pop(check_id, []), case.is_strict))
    assert not remaining_findings, "every finding belongs to a check"
    return checks


def _build_check(
    check_id: str, summary: str, coverage: Sequence[Coverage], findings: Sequence[Finding], is_strict: bool
) -> Check:
    if not (coverage or findings):
        return build_skipped_check(check_id, summary)
    if any(finding.accepted and (is_strict or not finding.hazard) for finding in findings):
        summary = ACCEPTED_SUMMARY
    return build_check(check_id, summary, coverage, findings, is_strict)


def _build_audit_check(context: CheckContext, sites: tuple[SiteRecord, ...]) -> Check:
    case = context.case
    subject = case.subject
    check = check_audit(subject.audit, sites, subject.imported_symbols, case.is_strict, find_unexercised_calls(context))
    return apply_accept_entries(check, subject.contract.accept, case.today, case.is_strict)


def _list_deletions(context: CheckContext, evaluated_boot: EvaluatedBoot) -> tuple[Deletion, ...]:
    deletions = []
    for evaluation in evaluated_boot.evaluations:
        if evaluation.loss.kind == "table":
            continue
        allowed_by = None
        if evaluation.is_allowed:
            allowed_by = "; ".join(map(evaluated_boot.format_declared_rule, evaluation.matching_rules))
        deletions.append(Deletion(context.build_loss_record(evaluation.loss, evaluated_boot.initial_state), allowed_by))
    return tuple(deletions)


def _list_runtime_codes(violations: Iterable[Violation]) -> dict[str, tuple[str, ...]]:
    codes: dict[str, tuple[str, ...]] = {}
    for violation in violations:
        if violation.snapshot_file:
            codes[violation.snapshot_file] = (*codes.get(violation.snapshot_file, ()), violation.finding.code)
    return codes
