"""Check the histories in which two releases take turns on one home.

The durability model and the usual checks read each boot, with the contract of the release that ran it. This module adds
only what is particular to a rollback: a control in which the previous release takes every turn, and named suppressions
for what the change of release did not cause.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from msgspec.structs import replace

from verify.base.text import format_list
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.durability.boot_window import BootWindow
from verify.checks.durability.calibration import Releases
from verify.checks.durability.forget_rules import RuleEvaluation
from verify.checks.durability.loss_violations import find_loss_violations
from verify.checks.durability.model import evaluate_boot_rules
from verify.checks.durability.observed_losses import LossKey, ObservedLoss, list_record_keys
from verify.checks.properties.boot_lifecycle import find_boot_violations
from verify.checks.properties.file_integrity import find_file_integrity_violations
from verify.checks.properties.routes import find_route_violations
from verify.checks.properties.witness_health import find_witness_violations, get_witness_coverage
from verify.checks.reporting.loss_messages import format_call_stack
from verify.checks.rollback.preexisting import PreexistingLosses
from verify.checks.rollback.refusal import find_unloaded_edges, has_moved_store_aside, has_refused_store
from verify.checks.suppressions import Suppression, SuppressionReason
from verify.checks.violations import Violation
from verify.datamodel.case import Case, PreviousReleaseRun, RollbackHistories
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import History
from verify.datamodel.result import Finding
from verify.datamodel.trial_kinds import TrialPurpose
from verify.store.compare import compare_stores
from verify.store.field_diff import VANISHED

_NOT_BUILT_REMEDY = (
    "Name a revision that runs here with --previous. To go without, leave that out, or give `release` --no-previous."
)
_REFUSAL_KINDS = ("refusal", "crash", "reply")


class RollbackAnalysis:
    def __init__(self, context: CheckContext, previous: PreviousReleaseRun) -> None:
        self.previous = previous
        self.violations: list[Violation] = []
        self.untested_findings: list[Finding] = []
        self.boots_by_purpose: dict[TrialPurpose, list[EvaluatedBoot]] = {"upgrade": [], "rollback": []}
        self.second_boots: list[tuple[EvaluatedBoot, EvaluatedBoot]] = []  # by each release, on equivalent homes
        self.preexisting_violations: list[str] = []
        self._evaluated_boots: list[EvaluatedBoot] = []
        self._control_boots: list[EvaluatedBoot] = []
        self._has_baseline_losses = False
        self._has_served_without_store = False
        if previous.case is None:
            message = f"The previous release, {previous.name}, could not be built: {previous.build_error}"
            finding = Finding(
                FindingCode.RELEASE_PREVIOUS_NOT_BUILT, message, _NOT_BUILT_REMEDY, outcome="inconclusive"
            )
            self.untested_findings.append(finding)
            return

        self.current_context, self.previous_context = _create_contexts(context.case, previous, previous.case)
        self._releases = Releases(self.current_context.release, self.previous_context.release)
        self._baseline_causes = _find_baseline_causes(context)
        runtime_losses = PreexistingLosses.from_runtime(previous.case)
        for histories in previous.rollbacks:
            self._check_home(histories, runtime_losses)
        self._add_loss_violations()
        self.preexisting_violations = self._describe_preexisting_violations()

    def list_suppressions(self) -> list[Suppression]:
        logs = [evaluated_boot.durability.suppression_log for evaluated_boot in self._evaluated_boots]
        return [suppression for log in logs for suppression in log.list_suppressions()]

    def format_pass_summary(self, purpose: TrialPurpose) -> str:
        """Return what holds for `purpose` if no finding is decisive."""
        exceptions = []
        if self._has_baseline_losses:
            exceptions.append("those above")
        if self.preexisting_violations:
            exceptions.append("its own faults")
        summary = f"no loss but {' and '.join(exceptions)}" if exceptions else "no memory lost"
        kinds = {violation.kind for violation in self.violations if violation.purpose == purpose == "rollback"}
        return summary if kinds.isdisjoint(_REFUSAL_KINDS) else f"refused; {summary}"

    def _evaluate_history(self, history: History) -> list[EvaluatedBoot]:
        # The previous release's context holds every history, so it knows of each restriction by the sandbox.
        evaluated_boots = self.previous_context.evaluate_history(history, self._releases)
        self._evaluated_boots += evaluated_boots
        return evaluated_boots

    def _check_home(self, histories: RollbackHistories, runtime_losses: PreexistingLosses) -> None:
        alone = self._evaluate_history(histories.control_history)
        first_boot, *alternating = self._evaluate_history(histories.alternating_history)
        self._control_boots += alone
        control = [*alone, first_boot]
        control_violations = _find_other_violations(self.previous_context, control, with_replies=True)
        self._add_violations("rollback", (item for item in control_violations if item.kind == "machine"))
        if not all(map(_has_run_observably, control)):
            self.untested_findings.append(self._report_broken_release(control[0], control_violations))
            return

        preexisting = runtime_losses.add_control_boots(control)
        control_causes = {_get_cause_across_trials(violation) for violation in control_violations}
        self.second_boots.append((control[1], alternating[0]))
        self._check_upgrade_and_rollback(alternating, preexisting, control_causes)
        for rolled_back in alternating[1:2]:
            self._add_violations("rollback", find_unloaded_edges(control[0].boot, rolled_back.boot))
        for history, restart_history in histories.single_write_histories:
            # What a plain restart of this build loses is not the rollback's doing.
            restarted = self._evaluate_history(restart_history)[1:] if restart_history else []
            boots = self._evaluate_history(history)
            self._check_upgrade_and_rollback(boots, preexisting.add_control_boots(restarted), control_causes)

    def _check_upgrade_and_rollback(
        self, boots: Sequence[EvaluatedBoot], preexisting: PreexistingLosses, control_causes: set[Hashable]
    ) -> None:
        """`boots` are this build's, then the previous release's, then this build's again."""
        upgraded, *later_boots = boots
        self._check_current_boots("upgrade", [upgraded], preexisting)
        if not (upgraded.boot.is_ready and later_boots):
            return
        rolled_back, *upgraded_again = later_boots
        violations = _find_other_violations(self.previous_context, [rolled_back], with_replies=True)
        violations = [
            violation for violation in violations if _get_cause_across_trials(violation) not in control_causes
        ]
        self._add_violations("rollback", violations)

        if has_refused_store(rolled_back, upgraded.boot, self._answers_with_errors(rolled_back, violations)):
            self._record_refusal(rolled_back, upgraded)
            if has_moved_store_aside(rolled_back.boot, upgraded.boot):
                return
        else:
            rolled_back = self._exclude_restored_fields(rolled_back, upgraded, upgraded_again)
            rolled_back = self._exclude_currently_allowed_losses(rolled_back)
            self.boots_by_purpose["rollback"].append(_exclude_preexisting_losses(rolled_back, preexisting))
        self._check_current_boots("rollback", upgraded_again, preexisting)

    def _answers_with_errors(self, rolled_back: EvaluatedBoot, violations: Sequence[Violation]) -> bool:
        """Where the previous release was sent no request, its answers in the longer trial decide."""
        if any(violation.kind == "reply" for violation in violations):
            return True
        return self._has_served_without_store and not rolled_back.boot.has_probed_routes

    def _record_refusal(self, rolled_back: EvaluatedBoot, upgraded: EvaluatedBoot) -> None:
        reason = SuppressionReason.STORE_REFUSED_BY_PREVIOUS_RELEASE
        self.boots_by_purpose["rollback"].append(_exclude_evaluations(rolled_back, reason, lambda _: True))
        if rolled_back.boot.is_ready:
            self._has_served_without_store = True
            is_moved = has_moved_store_aside(rolled_back.boot, upgraded.boot)
            action = "moves the store aside" if is_moved else "leaves the store unchanged"
            message = f"It {action}, and starts with none of its memories."
            finding = Finding(FindingCode.RELEASE_ROLLBACK_REFUSED, message, "", boots=(rolled_back.boot.name,))
            self.violations.append(Violation("rollback", "refusal", finding, detail=is_moved))

    def _check_current_boots(
        self, purpose: TrialPurpose, boots: Sequence[EvaluatedBoot], preexisting: PreexistingLosses
    ) -> None:
        def is_reported_by_baseline(evaluation: RuleEvaluation) -> bool:
            return not evaluation.is_allowed and _get_loss_cause(evaluation.loss) in self._baseline_causes

        for evaluated_boot in boots:
            reason = SuppressionReason.REPORTED_BY_BASELINE_TRIAL
            remaining = _exclude_evaluations(evaluated_boot, reason, is_reported_by_baseline)
            self._has_baseline_losses |= len(remaining.evaluations) < len(evaluated_boot.evaluations)
            remaining = _exclude_preexisting_losses(remaining, preexisting, only_from_earlier_boots=True)
            self.boots_by_purpose[purpose].append(remaining)
        self._add_violations("upgrade", _find_other_violations(self.current_context, boots, with_replies=False))

    def _exclude_restored_fields(
        self, rolled_back: EvaluatedBoot, upgraded: EvaluatedBoot, upgraded_again: Sequence[EvaluatedBoot]
    ) -> EvaluatedBoot:
        """A field that the previous release drops is not lost if this build fills it in again as it was."""
        before = upgraded.durability.final_store
        after = next((dump for evaluated_boot in upgraded_again for dump in evaluated_boot.boot.dumps), None)
        if before is None or after is None:
            return rolled_back
        changes = compare_stores(before, after, self.previous_context.contract.store.volatile)
        lost_keys = {key for change in changes for key in list_record_keys(change)}

        def is_restored(loss: ObservedLoss, key: LossKey) -> bool:
            return key not in lost_keys and loss.has_only_description(key, VANISHED)

        log = rolled_back.durability.suppression_log
        evaluations = [
            replace(evaluation, loss=loss)
            for evaluation in rolled_back.evaluations
            for loss in log.exclude_records([evaluation.loss], SuppressionReason.RESTORED_AFTER_UPGRADE, is_restored)
        ]
        return replace(rolled_back, evaluations=evaluations)

    def _exclude_currently_allowed_losses(self, rolled_back: EvaluatedBoot) -> EvaluatedBoot:
        """This build's contract may have a rule that the previous one lacked for the same deletion."""
        if not rolled_back.disallowed_evaluations:
            return rolled_back
        rules = self.current_context.contract.boot_forget_rules
        evaluations = evaluate_boot_rules(BootWindow(rolled_back.durability), rules, is_rollback_history=True)
        allowed_keys = {evaluation.loss.key for evaluation in evaluations if evaluation.is_allowed}
        return _exclude_evaluations(
            rolled_back,
            SuppressionReason.ALLOWED_BY_CURRENT_CONTRACT,
            lambda evaluation: not evaluation.is_allowed and evaluation.loss.key in allowed_keys,
        )

    def _add_loss_violations(self) -> None:
        for purpose, boots in self.boots_by_purpose.items():
            for context, program in ((self.current_context, "observed"), (self.previous_context, "previous")):
                own_boots = [evaluated_boot for evaluated_boot in boots if evaluated_boot.boot.start.program == program]
                self.violations += find_loss_violations(context.restrict_to_boots(own_boots), purpose)

    def _add_violations(self, purpose: TrialPurpose, violations: Iterable[Violation]) -> None:
        self.violations += [replace(violation, purpose=purpose) for violation in violations]

    def _describe_preexisting_violations(self) -> list[str]:
        context = self.previous_context.restrict_to_boots(self._control_boots)
        descriptions = []
        for violation in (*find_boot_violations(context), *find_loss_violations(context)):
            finding = violation.finding
            caller = f" in {format_call_stack(finding.functions)}" if finding.functions else ""
            descriptions.append(f"{finding.code}{caller}")
        return list(dict.fromkeys(descriptions))

    def _report_broken_release(self, first_boot: EvaluatedBoot, violations: Sequence[Violation]) -> Finding:
        codes = dict.fromkeys(violation.finding.code for violation in violations if violation.kind != "reply")
        cause = format_list(list(codes)) or "it could not be observed"
        return Finding(
            FindingCode.RELEASE_PREVIOUS_BROKEN,
            f"{self.previous.name} fails by itself on the {first_boot.initial_state.name} store ({cause}), "
            "so no upgrade or rollback was tried there.",
            "Do not plan to roll back to it. Name an earlier release with --previous.",
            hazard=True,
            outcome="inconclusive",
        )


def _create_contexts(
    case: Case, previous: PreviousReleaseRun, previous_case: Case
) -> tuple[CheckContext, CheckContext]:
    """Return the contexts for this build's boots and for the previous release's.

    This build's contract decides which fields are volatile, and which findings are accepted, for both.
    """
    shared_histories = [history for rollback in previous.rollbacks for history in rollback.histories]
    control_histories = [rollback.control_history for rollback in previous.rollbacks]
    current_contract = case.subject.contract
    contract = previous_case.subject.contract
    store = replace(contract.store, volatile=(*contract.store.volatile, *current_contract.store.volatile))
    previous_case = replace(
        previous_case,
        subject=replace(previous_case.subject, contract=replace(contract, store=store, accept=current_contract.accept)),
        histories=control_histories + shared_histories,
        show_content=case.show_content,
        today=case.today,
    )
    current_case = replace(case, histories=shared_histories, snapshots=[], previous=None)
    return CheckContext(current_case), CheckContext(previous_case)


def _find_baseline_causes(context: CheckContext) -> set[Hashable]:
    """Return the causes of the losses that block without any change of release."""
    boots = [boot for boot in context.boots if boot.durability.history.trial.kind.is_baseline]
    return {_get_loss_cause(evaluation.loss) for boot in boots for evaluation in boot.disallowed_evaluations}


def _get_loss_cause(loss: ObservedLoss) -> Hashable:
    request = loss.acknowledged_request.request if loss.acknowledged_request else None
    return loss.kind, loss.stack, loss.field_names, request


def _get_cause_across_trials(violation: Violation) -> Hashable:
    return violation.finding.code, violation.finding.names


def _find_other_violations(
    context: CheckContext, boots: Sequence[EvaluatedBoot], *, with_replies: bool
) -> list[Violation]:
    """Return the violations of `boots` other than losses."""
    context = context.restrict_to_boots(boots)
    violations = [*find_boot_violations(context), *find_file_integrity_violations(context)]
    violations += find_witness_violations(context)
    if with_replies:
        violations += find_route_violations(context)
    return violations


def _has_run_observably(evaluated_boot: EvaluatedBoot) -> bool:
    is_covered = all(coverage.is_known for coverage in get_witness_coverage(evaluated_boot).values())
    return bool(evaluated_boot.boot.dumps) and is_covered and not evaluated_boot.durability.unreadable_dumps


def _exclude_preexisting_losses(
    evaluated_boot: EvaluatedBoot, preexisting: PreexistingLosses, *, only_from_earlier_boots: bool = False
) -> EvaluatedBoot:
    is_preexisting = preexisting.create_matcher(evaluated_boot)

    def is_suppressed(evaluation: RuleEvaluation) -> bool:
        if evaluation.is_allowed or (only_from_earlier_boots and not evaluation.loss.is_from_earlier_boot):
            return False
        return is_preexisting(evaluation.loss)

    return _exclude_evaluations(evaluated_boot, SuppressionReason.PREEXISTING_IN_PREVIOUS_RELEASE, is_suppressed)


def _exclude_evaluations(
    evaluated_boot: EvaluatedBoot, reason: SuppressionReason, predicate: Callable[[RuleEvaluation], bool]
) -> EvaluatedBoot:
    log = evaluated_boot.durability.suppression_log
    evaluations = [
        evaluation
        for evaluation in evaluated_boot.evaluations
        if not log.suppress_if(predicate(evaluation), reason, evaluation.loss.key)
    ]
    return replace(evaluated_boot, evaluations=evaluations)
