"""Limit how often a report repeats one loss. Every loss stays listed at least once, and no verdict changes."""

from collections import Counter
from collections.abc import Hashable

from msgspec.structs import replace

from verify.datamodel.result import BootRecord, Finding, Loss, Result

# Each limit is divided evenly over the report, so a small report omits nothing.
MAX_REPEATED_LOSS_COUNT = 5000
# Applies separately to the deletions that a rule allowed, and to those that a finding lists.
MAX_BOOT_DELETION_COUNT = 1000
_MIN_QUOTA = 3  # every finding and boot keeps some examples


def compact_result(result: Result) -> Result:
    """Return `result` with repeated losses replaced by counts.

    The most severe finding that has a loss lists it. Later findings, and boots, list up to a quota of repeats.
    """
    listed_identities: set[Hashable] = set()
    findings_with_losses = [finding for finding in result.findings if finding.nodes]
    finding_quota = _compute_quota(MAX_REPEATED_LOSS_COUNT, len(findings_with_losses))
    compacted_findings = {
        id(finding): _compact_finding(finding, listed_identities, finding_quota) for finding in findings_with_losses
    }
    checks = []
    for check in result.checks:
        findings = tuple(compacted_findings.get(id(finding), finding) for finding in check.findings)
        checks.append(replace(check, findings=findings))
    boot_quota = _compute_quota(MAX_BOOT_DELETION_COUNT, sum(bool(boot.deletions) for boot in result.boots))
    boots = tuple(_compact_boot(boot, listed_identities, boot_quota) for boot in result.boots)
    return replace(result, checks=tuple(checks), boots=boots)


def _compute_quota(limit: int, holder_count: int) -> int:
    return max(_MIN_QUOTA, limit // max(holder_count, 1))


def _register_loss(loss: Loss, listed_identities: set[Hashable]) -> bool:
    """Add `loss` to `listed_identities`, and return whether it is new there."""
    previous_count = len(listed_identities)
    listed_identities.add(loss.identity)
    return len(listed_identities) > previous_count


def _compact_finding(finding: Finding, listed_identities: set[Hashable], quota: int) -> Finding:
    repeats = []
    for index, loss in enumerate(finding.nodes):
        if not _register_loss(loss, listed_identities):
            repeats.append((loss.canary, index))
    omitted_indexes = {index for _, index in sorted(repeats)[quota:]}  # canaries sort last, so are omitted first
    losses = tuple(loss for index, loss in enumerate(finding.nodes) if index not in omitted_indexes)
    return replace(finding, nodes=losses, nodes_elsewhere=finding.nodes_elsewhere + len(omitted_indexes))


def _compact_boot(boot: BootRecord, listed_identities: set[Hashable], quota: int) -> BootRecord:
    deletions = []
    # Both are keyed by whether a rule allowed the deletion.
    total_counts = Counter[bool]()
    omitted_counts = Counter[bool]()
    for deletion in boot.deletions:
        is_allowed = deletion.allowed_by is not None
        total_counts[is_allowed] += 1
        is_unlisted_loss = not is_allowed and _register_loss(deletion.loss, listed_identities)
        if is_unlisted_loss or total_counts[is_allowed] <= quota:
            deletions.append(deletion)
        else:
            omitted_counts[is_allowed] += 1
    return replace(
        boot,
        deletions=tuple(deletions),
        allowed_omitted=boot.allowed_omitted + omitted_counts[True],
        deletions_elsewhere=boot.deletions_elsewhere + omitted_counts[False],
    )
