"""Turn violations into the report's findings: policy, then accepts, then deduplication.

Invariant: violations are merged only if they have the same cause, the same policy entry and the same accept entry. So
an accepted violation never stands in for one that blocks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from verify.checks.accept import apply_accept_entry, find_accept_entry
from verify.checks.context import CheckContext
from verify.checks.deduplication import merge_findings_by_key
from verify.checks.policy import POLICY, PolicyEntry
from verify.checks.properties.refused_calls import attribute_to_refused_calls
from verify.checks.reporting.reproduction import add_reproduction, get_trigger_stack
from verify.checks.violations import Violation
from verify.contract.model import AcceptedFinding
from verify.datamodel.result import Finding


def resolve_violations(context: CheckContext, violations: Iterable[Violation]) -> dict[str, list[Finding]]:
    """Return the findings by check id."""
    violations = attribute_to_refused_calls(context, violations)
    reference_causes = {violation.cause for violation in violations if violation.purpose == "ordinary"}
    keyed_findings: dict[str, list[tuple[Hashable, Finding]]] = defaultdict(list)
    for violation in violations:
        policy_entry = POLICY[violation.purpose][violation.kind]
        if policy_entry.severity == "correct":
            continue
        if violation.cause in reference_causes:  # it needs no trigger, so it is reported without this trial's
            policy_entry = POLICY["ordinary"][violation.kind]
        accept_entry, finding = apply_policy_and_accept(context, violation, policy_entry)
        keyed_findings[policy_entry.check_id].append(((violation.cause, policy_entry, accept_entry), finding))
    return {
        check_id: [add_reproduction(context, finding) for finding in merge_findings_by_key(findings)]
        for check_id, findings in keyed_findings.items()
    }


def apply_policy_and_accept(
    context: CheckContext, violation: Violation, policy_entry: PolicyEntry
) -> tuple[AcceptedFinding | None, Finding]:
    """Return the accept entry that matches `violation`, and its finding under `policy_entry` and that entry."""
    finding = policy_entry.apply_to_finding(violation.finding)
    accept_entry = match_accept_entry(context, finding.code, finding.functions, finding.boots[:1])
    return accept_entry, apply_accept_entry(finding, policy_entry.check_id, accept_entry, context.case.today)


def match_accept_entry(
    context: CheckContext, code: str, stack: tuple[str, ...], boot_names: Iterable[str]
) -> AcceptedFinding | None:
    """An entry's `function` may be on `stack`, or on the stack of the call at which a fault was injected."""
    entries = context.contract.accept
    if not entries:
        return None
    histories = filter(None, map(context.history_by_boot_name.get, boot_names))
    trigger_functions = [function for history in histories for function in get_trigger_stack(history)]
    return find_accept_entry(entries, code, (*stack, *trigger_functions))
