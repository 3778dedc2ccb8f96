"""Combine the checks of a run that an error stopped with the check that reports the error."""

from collections.abc import Iterable

from msgspec.structs import replace

from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, build_check

# These findings state that no trial did something, which a missing trial might have done.
_ABSENCE_CODES = frozenset(
    {
        FindingCode.AUDIT_UNEXERCISED,
        FindingCode.WITNESS_FAULT_NOT_MET,
        FindingCode.WITNESS_NO_COVERAGE,
        FindingCode.WITNESS_SAVE_UNSEEN,
    }
)


def restrict_to_observed_findings(check: Check, strict: bool) -> Check:
    """Return `check` for a run with missing trials: it keeps what was observed, and never passes."""
    findings = tuple(finding for finding in check.findings if finding.code not in _ABSENCE_CODES)
    if any(finding.is_decisive(strict) for finding in findings):
        return build_check(check.id, "", check.coverage, findings, strict)
    return replace(check, outcome="skipped", summary="not completed", findings=findings)


def add_error_checks(checks: Iterable[Check], error_checks: Iterable[Check], strict: bool) -> tuple[Check, ...]:
    """Return `checks` with `error_checks`. Two checks with the same id are merged, so no finding is dropped."""
    check_by_id = {check.id: check for check in checks}
    for error_check in error_checks:
        existing = check_by_id.get(error_check.id)
        if existing and existing.findings and existing != error_check:  # a failed preflight check is in both
            findings = (*existing.findings, *error_check.findings)
            check_by_id[error_check.id] = build_check(error_check.id, "", existing.coverage, findings, strict)
        else:
            check_by_id[error_check.id] = error_check
    return tuple(check_by_id.values())
