"""Apply `[[accept]]`. An entry covers a hazard, or a finding of `--deep` or a rollback, until it expires.

It never covers a loss that the default check finds.
"""

from collections.abc import Collection, Sequence
from datetime import date

from msgspec.structs import replace

from verify.contract.model import AcceptedFinding
from verify.datamodel.result import Check, Finding, build_check

ACCEPTED_SUMMARY = "nothing but accepted findings"
_ACCEPTABLE_CHECK_IDS = ("deep", "rollback")


def is_covered_by_entry(entry: AcceptedFinding, finding: Finding) -> bool:
    return _is_match(entry, finding.code, finding.functions)


def find_accept_entry(
    entries: Sequence[AcceptedFinding], code: str, functions: Collection[str]
) -> AcceptedFinding | None:
    """Return the matching entry that expires last."""
    matching_entries = [entry for entry in entries if _is_match(entry, code, functions)]
    return max(matching_entries, key=lambda entry: entry.expires, default=None)


def apply_accept_entry(finding: Finding, check_id: str, entry: AcceptedFinding | None, today: date) -> Finding:
    """Return `finding` as accepted by `entry`, or with the reason why `entry` does not apply."""
    if entry is None:
        return finding
    if not (finding.hazard or (check_id in _ACCEPTABLE_CHECK_IDS and finding.outcome == "block")):
        return replace(finding, message=f"{finding.message} [[accept]] cannot cover this.")
    if entry.expires < today:
        return replace(finding, message=f"{finding.message} Its [[accept]] expired on {entry.expires}.")
    return replace(finding, accepted=f"{entry.reason} (until {entry.expires})")


def accept_finding(finding: Finding, check_id: str, entries: Sequence[AcceptedFinding], today: date) -> Finding:
    """Apply whichever of `entries` matches `finding`, which did not come from a violation."""
    return apply_accept_entry(finding, check_id, find_accept_entry(entries, finding.code, finding.functions), today)


def apply_accept_entries(check: Check, entries: Sequence[AcceptedFinding], today: date, strict: bool) -> Check:
    findings = tuple(accept_finding(finding, check.id, entries, today) for finding in check.findings)
    if findings == check.findings:
        return check
    summary = check.summary if check.outcome == "pass" else ACCEPTED_SUMMARY
    return build_check(check.id, summary, check.coverage, findings, strict)


def _is_match(entry: AcceptedFinding, code: str, functions: Collection[str]) -> bool:
    return entry.code == code and (entry.function is None or entry.function in functions)
