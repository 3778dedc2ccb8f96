"""Merge the findings that several boots showed into one."""

from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from verify.datamodel.result import Finding


def merge_findings_by_key(keyed_findings: Iterable[tuple[Hashable, Finding]]) -> list[Finding]:
    """Return the first finding for each key, with the boots of all that have that key."""
    findings_by_key: dict[Hashable, list[Finding]] = {}
    for key, finding in keyed_findings:
        findings_by_key.setdefault(key, []).append(finding)
    return [
        replace(findings[0], boots=tuple(dict.fromkeys(boot for finding in findings for boot in finding.boots)))
        for findings in findings_by_key.values()
    ]


def deduplicate_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings that differ only in their boots."""
    return merge_findings_by_key((replace(finding, boots=()), finding) for finding in findings)
