"""Group the losses that no rule allows into violations, one for each cause.

Invariants:

- Losses are grouped only if the same accept entry, or none, matches each of them.
- A loss is left out as a repeat only if a violation that blocks, and is not accepted, already reports it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.durability.forget_rules import RuleEvaluation
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.policy import POLICY
from verify.checks.reporting.loss_messages import LossGroup, describe_losses, get_loss_code
from verify.checks.resolution import apply_policy_and_accept, match_accept_entry
from verify.checks.violations import Violation, ViolationKind
from verify.contract.model import AcceptedFinding
from verify.datamodel.result import Finding, Loss
from verify.datamodel.trial_kinds import TrialPurpose, get_trial_kind
from verify.runtime.nodes import get_field_text, get_node_type


class _BootLoss(NamedTuple):
    evaluated_boot: EvaluatedBoot
    evaluation: RuleEvaluation

    @property
    def loss(self) -> ObservedLoss:
        return self.evaluation.loss


class _LossCause(NamedTuple):
    kind: ViolationKind
    loss_kind: str
    violated_bound: tuple[str, ...]  # the rule as the contract states it, and its key
    stack: tuple[str, ...]
    route: str
    snapshot_file: str
    accept_entry: AcceptedFinding | None = None


def find_loss_violations(context: CheckContext, purpose: TrialPurpose | None = None) -> Iterator[Violation]:
    """Yield the violations of `context.boots`, under `purpose` if it is given and otherwise under their trials'.

    Purposes are taken in the policy's order, so a trial with a trigger reports only what simpler trials did not.
    """
    reported_records: set[Hashable] = set()
    baseline_stacks: set[tuple[str, ...]] = set()
    for trial_purpose, boot_losses in _group_by_purpose(context, purpose).items():
        new_losses = [
            boot_loss
            for boot_loss in boot_losses
            if _get_cross_trial_key(boot_loss) not in reported_records and boot_loss.loss.stack not in baseline_stacks
        ]
        for cause, group in _group_by_cause(context, trial_purpose, new_losses).items():
            finding = _build_finding(context, group)
            violation = Violation(trial_purpose, cause.kind, finding, detail=(cause, finding.boots))
            yield violation
            if _is_blocking(context, violation):
                reported_records.update(map(_get_cross_trial_key, group))
                if cause.stack and get_trial_kind(trial_purpose).is_baseline:
                    baseline_stacks.add(cause.stack)


def _is_blocking(context: CheckContext, violation: Violation) -> bool:
    policy_entry = POLICY[violation.purpose][violation.kind]
    _, finding = apply_policy_and_accept(context, violation, policy_entry)
    return policy_entry.severity == "block" and finding.accepted is None


def _group_by_purpose(context: CheckContext, purpose: TrialPurpose | None) -> dict[TrialPurpose, list[_BootLoss]]:
    losses_by_purpose: dict[TrialPurpose, list[_BootLoss]] = {known_purpose: [] for known_purpose in POLICY}
    for evaluated_boot in context.boots:
        is_baseline = evaluated_boot.durability.history.trial.kind.is_baseline
        own_purpose: TrialPurpose = "ordinary" if is_baseline else evaluated_boot.purpose
        for evaluation in evaluated_boot.disallowed_evaluations:
            losses_by_purpose[purpose or own_purpose].append(_BootLoss(evaluated_boot, evaluation))
    return losses_by_purpose


def _group_by_cause(
    context: CheckContext, purpose: TrialPurpose, boot_losses: Sequence[_BootLoss]
) -> dict[_LossCause, list[_BootLoss]]:
    """Return the groups. In each, the losses whose caller is known come first."""
    callers = _KnownCallers([boot_loss.loss for boot_loss in boot_losses])
    groups: dict[_LossCause, list[_BootLoss]] = defaultdict(list)
    for boot_loss in sorted(boot_losses, key=lambda item: (not item.loss.stack, not item.loss.has_delete_call)):
        cause = _get_cause(context, boot_loss, callers)
        code = POLICY[purpose][cause.kind].code or get_loss_code(boot_loss.evaluation)
        # A loss that only resembles one with a known caller is no proof of that caller, unless no tap could name it.
        boot = boot_loss.evaluated_boot.boot
        stack = boot_loss.loss.stack if "tap" in boot.coverage else cause.stack
        groups[cause._replace(accept_entry=match_accept_entry(context, code, stack, [boot.name]))].append(boot_loss)
    return groups


class _KnownCallers:
    """Lets a loss without a stack join the losses of the same node, or else of the same label and type."""

    def __init__(self, losses: Sequence[ObservedLoss]) -> None:
        self._deleted_ids = {loss.id for loss in losses if loss.has_delete_call}
        self._stacks: dict[Hashable, tuple[str, ...]] = {}
        for loss in losses:
            if loss.stack:
                self._stacks.setdefault((loss.kind, loss.id), loss.stack)
                self._stacks.setdefault(_get_node_class(loss), loss.stack)

    def find_stack(self, loss: ObservedLoss) -> tuple[str, ...]:
        return loss.stack or self._stacks.get((loss.kind, loss.id)) or self._stacks.get(_get_node_class(loss), ())

    def is_deleted_by_call(self, loss: ObservedLoss) -> bool:
        return bool(self.find_stack(loss)) or (loss.kind == "deleted" and loss.id in self._deleted_ids)


def _get_cause(context: CheckContext, boot_loss: _BootLoss, callers: _KnownCallers) -> _LossCause:
    evaluated_boot, evaluation = boot_loss
    loss = evaluation.loss
    kind: ViolationKind = "deleted" if callers.is_deleted_by_call(loss) else "vanished"
    violated_bound: tuple[str, ...] = ()
    if loss.is_lost_on_restart:
        kind = "write_lost"
    elif evaluation.bound_violations:
        violation = evaluation.bound_violations[0]
        violated_bound = (evaluated_boot.format_declared_rule(violation.group.rule), violation.bound)
    request = loss.acknowledged_request
    if request is None and evaluated_boot.durability.history.trial.kind.has_generated_requests:
        request = loss.active_request
    return _LossCause(
        kind=kind,
        loss_kind="" if loss.acknowledged_request else loss.kind,
        violated_bound=violated_bound,
        stack=callers.find_stack(loss),
        route=context.redactor.redact_route(request.request) if request else "",
        snapshot_file=evaluated_boot.initial_state.snapshot_file,
    )


def _build_finding(context: CheckContext, group: Sequence[_BootLoss]) -> Finding:
    """Return the finding for one cause. It leads with the boot that lost the most of the user's own memories."""
    losses_by_boot_name: dict[str, list[_BootLoss]] = defaultdict(list)
    for boot_loss in group:
        losses_by_boot_name[boot_loss.evaluated_boot.boot.name].append(boot_loss)
    worst_first = sorted(losses_by_boot_name.values(), key=_measure_severity, reverse=True)
    example = group[0].evaluation
    loss_group = LossGroup(
        worst_boot=worst_first[0][0].evaluated_boot,
        worst_boot_losses=[boot_loss.loss for boot_loss in worst_first[0]],
        all_losses=[boot_loss.loss for boot_loss in group],
        example=example,
    )
    return replace(
        describe_losses(context, loss_group),
        boots=tuple(boot_losses[0].evaluated_boot.boot.name for boot_losses in worst_first),
        nodes=_list_loss_records(context, [boot_loss for boot_losses in worst_first for boot_loss in boot_losses]),
        functions=example.loss.stack,
    )


def _measure_severity(boot_losses: Sequence[_BootLoss]) -> tuple[int, bool, int]:
    initial_state = boot_losses[0].evaluated_boot.initial_state
    users_node_count = 0
    if initial_state.is_private:
        users_node_count = sum(boot_loss.loss.id not in initial_state.canary_ids for boot_loss in boot_losses)
    return users_node_count, bool(boot_losses[0].loss.stack), len(boot_losses)


def _list_loss_records(context: CheckContext, boot_losses: Sequence[_BootLoss]) -> tuple[Loss, ...]:
    """Return one record for each lost node or edge, with the witnesses of every boot."""
    records: dict[Hashable, Loss] = {}
    for evaluated_boot, evaluation in boot_losses:
        loss = evaluation.loss
        if loss.kind == "table":
            continue
        key: Hashable = loss.key
        if loss.id in evaluated_boot.initial_state.canary_ids and not loss.change:
            key = (loss.identity[1:], loss.kind)  # a canary has another id in each store that it is seeded in
        record = records.get(key) or context.build_loss_record(loss, evaluated_boot.initial_state)
        witnesses = tuple(dict.fromkeys(record.witnesses + loss.witnesses))
        records[key] = replace(record, witnesses=witnesses, stack=record.stack or loss.stack)
    return tuple(records.values())


def _get_cross_trial_key(boot_loss: _BootLoss) -> Hashable:
    """Return what identifies the loss in another trial, where a node that the soul creates has another id."""
    loss = boot_loss.loss
    initial_state = boot_loss.evaluated_boot.initial_state
    if loss.acknowledged_request:
        return loss.acknowledged_request.request
    if loss.fields:
        return loss.kind, *sorted(loss.field_names)
    if loss.id not in initial_state.node_ids:
        return _get_node_class(loss), loss.stack
    if loss.id in initial_state.canary_ids:
        return _get_node_class(loss), loss.stack, get_field_text(loss.node, "content")
    return loss.key


def _get_node_class(loss: ObservedLoss) -> tuple[str, str, str]:
    return loss.kind, get_field_text(loss.node, "label"), get_node_type(loss.node)
