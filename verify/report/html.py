"""The HTML report: one self-contained page that omits nothing and needs no network."""

from pathlib import PurePath

from verify.datamodel.result import BootRecord, Finding, Loss, Result, Witness
from verify.report import formatting
from verify.report.templating import render_template


def render_result(result: Result, contract_directory: PurePath) -> str:
    groups = formatting.group_findings(result)
    findings = [*groups.decisive, *groups.hazards, *groups.accepted]
    numbered_findings = []
    loss_groups = []
    for number, finding in enumerate(findings, 1):
        outcome = formatting.get_effective_outcome(finding, result.strict)
        numbered_findings.append((number, finding, outcome))
        loss_groups += [(number, finding, outcome, losses) for losses in _group_losses(finding)]
    return render_template(
        "gate.html",
        result=result,
        groups=groups,
        numbered_findings=numbered_findings,
        loss_groups=loss_groups,
        loss_summary=formatting.format_loss_counts(_collect_distinct_losses(groups.decisive)),
        loss_count=sum(len(finding.nodes) for finding in findings),
        list_witnesses=_list_witnesses,
    )


def _collect_distinct_losses(findings: list[Finding]) -> list[Loss]:
    """Return each loss once: several boots, or several findings, can report the same node."""
    losses_by_identity = {}
    for finding in findings:
        for loss in finding.nodes:
            losses_by_identity[loss.identity] = loss
    return list(losses_by_identity.values())


def _group_losses(finding: Finding) -> list[list[Loss]]:
    """Group the losses by canary flag, stack and witnesses, so that the page shows those once for each group."""
    groups: dict[object, list[Loss]] = {}
    for loss in formatting.select_top_losses(finding.nodes, len(finding.nodes)):
        groups.setdefault((loss.canary, loss.stack, loss.witnesses), []).append(loss)
    return list(groups.values())


def _list_witnesses(boot: BootRecord) -> list[Witness]:
    """Return `boot.witnesses`, then every other witness that observed one of its deletions."""
    witnesses = list(boot.witnesses)
    for deletion in boot.deletions:
        witnesses += deletion.loss.witnesses
    return list(dict.fromkeys(witnesses))
