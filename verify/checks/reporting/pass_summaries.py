"""Build what each check claims if it has no finding, and the coverage that supports the claim."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verify.base.text import format_count, format_duration, format_list
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.policy import POLICY
from verify.checks.properties.routes import select_probed_boots
from verify.checks.properties.services import list_attempted_offline_addresses
from verify.checks.properties.witness_health import get_witness_coverage
from verify.checks.reporting.fault_coverage import summarize_deep_trials
from verify.checks.rollback.analysis import RollbackAnalysis
from verify.contract.model import BOOT_COUNTER_RULE
from verify.datamodel.coverage import Coverage
from verify.datamodel.history import History
from verify.datamodel.trial import SendRequest
from verify.datamodel.trial_kinds import TrialPurpose

_SUPERVISOR_PROVENANCE = "the sandbox's supervisor"
# The id of each of these checks is also the purpose of its trials.
_RELEASE_CHECK_PREPOSITIONS: dict[TrialPurpose, str] = {"upgrade": "from", "rollback": "to"}


class PassSummary(NamedTuple):
    check_id: str
    claim: str  # if `coverage` is empty, why the check could not run
    coverage: list[Coverage]


def build_pass_summaries(context: CheckContext, rollbacks: RollbackAnalysis | None = None) -> Iterator[PassSummary]:
    """Yield the summaries in the order of the report."""
    yield _summarize_boots(context)
    yield _summarize_routes(context)
    if context.contract.scenario:
        yield _summarize_scenarios(context)
    yield _summarize_forgets(context)
    yield _summarize_witnesses(context)
    yield _summarize_services(context)
    yield _summarize_hazards(context)
    if rollbacks:
        yield from _summarize_rollback_analysis(rollbacks)
    else:
        yield from _summarize_release_boots(context)
    if context.case.is_deep:
        claim = summarize_deep_trials(context) or "no store could be seeded for the trials"
        yield PassSummary("deep", claim, _collect_coverage(_select_boots(context, "deep")))


def _summarize_boots(context: CheckContext) -> PassSummary:
    boot_count = len(context.boots)
    window_seconds = max((evaluated_boot.boot.covered_window_seconds for evaluated_boot in context.boots), default=0)
    claim = f"{format_count(boot_count, 'boot')} clean; up to {format_duration(window_seconds)} of the soul's clock"
    coverage = Coverage.create_complete(
        "boots", "from start to the end of shutdown", boot_count, _SUPERVISOR_PROVENANCE
    )
    return PassSummary("boot", claim, [coverage])


def _summarize_routes(context: CheckContext) -> PassSummary:
    boots = [evaluated_boot.boot for evaluated_boot in select_probed_boots(context)]
    if not boots:
        return PassSummary("routes", "no boot became ready", [])
    probe_count = sum(len(boot.route_probes) for boot in boots)
    route_count = len({exchange.route.request for exchange in boots[0].route_probes})
    coverage = Coverage.create_complete(
        "route probes", "each route in each ordinary boot", probe_count, "HTTP through the sandbox"
    )
    return PassSummary("routes", f"{format_count(route_count, 'route')} answered as the contract says", [coverage])


def _summarize_scenarios(context: CheckContext) -> PassSummary:
    coverage = []
    scenario_names = set()
    for history in context.case.histories:
        trial = history.trial
        if not (trial.scenario_name and trial.kind.is_reference):
            continue
        if history.boots[0].is_ready and context.has_run_normally(history):
            coverage.append(_build_step_coverage(history))
            scenario_names.add(trial.scenario_name)
    if not scenario_names:
        return PassSummary("scenarios", "no scenario could be started", [])
    return PassSummary("scenarios", f"{format_count(len(scenario_names), 'scenario')} held", coverage)


def _build_step_coverage(history: History) -> Coverage:
    planned_count = sum(isinstance(action, SendRequest) for action in history.trial.actions)
    sent_count = len({request.step_number for boot in history.boots for request in boot.sent_requests})
    return Coverage(history.trial.name, "every step", planned_count, sent_count, sent_count < planned_count, "HTTP")


def _summarize_forgets(context: CheckContext) -> PassSummary:
    evaluated_boots = _select_boots(context, "forgets")
    if not evaluated_boots:
        return PassSummary("forgets", "no boot could be checked", [])
    max_counter_count = 0
    max_deletion_count = 0
    for evaluated_boot in evaluated_boots:
        if evaluated_boot.durability.history.trial.kind.is_reference and not evaluated_boot.boot.sent_requests:
            evaluations = evaluated_boot.evaluations
            counter_count = sum(evaluation.matching_rules == (BOOT_COUNTER_RULE,) for evaluation in evaluations)
            max_counter_count = max(max_counter_count, counter_count)
            max_deletion_count = max(max_deletion_count, len(evaluations))
    claim = (
        f"no memory lost; per boot, {format_count(max_counter_count, 'counter')} "
        f"and {max_deletion_count - max_counter_count} more deleted by rule"
    )
    return PassSummary("forgets", claim, _collect_coverage(evaluated_boots))


def _summarize_witnesses(context: CheckContext) -> PassSummary:
    control_count = len(context.case.positive_control.nodes)
    coverage = [
        Coverage.create_complete("control", "deletions made by the gate", control_count, "the runtime, through cffi")
    ]
    canary_count = 0
    for result in context.case.seed_results:
        seeded_count = len(result.nodes)
        is_truncated = seeded_count < result.requested_count
        coverage.append(
            Coverage("canaries", "seeded", result.requested_count, seeded_count, is_truncated, "the gate's own record")
        )
        canary_count += seeded_count
    claim = f"log, tap and store each saw the control; {format_count(canary_count, 'canary', 'canaries')}"
    return PassSummary("witnesses", claim, coverage)


def _summarize_services(context: CheckContext) -> PassSummary:
    boots = [evaluated_boot.boot for evaluated_boot in context.boots]
    answered_count = sum(attempt.is_answered for boot in boots for attempt in boot.connection_attempts)
    offline_addresses = list_attempted_offline_addresses(context.contract, boots)
    remainder = f"offline: {format_list(offline_addresses)}" if offline_addresses else "none unanswered"
    claim = f"{format_count(answered_count, 'connection')} answered; {remainder}"
    return PassSummary("services", claim, [boot.network_coverage for boot in boots])


def _summarize_hazards(context: CheckContext) -> PassSummary:
    coverage = _collect_coverage(_select_boots(context, "hazards"))
    claim = "memories that quote a key were tried" if coverage else "no store could be seeded"
    return PassSummary("hazards", claim, coverage)


def _summarize_rollback_analysis(rollbacks: RollbackAnalysis) -> Iterator[PassSummary]:
    release_name = rollbacks.previous.name
    for purpose in _RELEASE_CHECK_PREPOSITIONS:
        if evaluated_boots := rollbacks.boots_by_purpose[purpose]:
            yield _build_release_summary(purpose, release_name, evaluated_boots, rollbacks.format_pass_summary(purpose))
    if not rollbacks.boots_by_purpose["rollback"]:
        trial_count = len(rollbacks.previous.rollbacks)
        coverage = Coverage.create_complete(release_name, "its own boots", trial_count, _SUPERVISOR_PROVENANCE)
        yield PassSummary(
            "rollback", f"to {release_name}: not tried", [coverage] if rollbacks.untested_findings else []
        )


def _summarize_release_boots(context: CheckContext) -> Iterator[PassSummary]:
    """Yield the summaries of upgrade and rollback trials that are among the case's own histories."""
    for purpose in _RELEASE_CHECK_PREPOSITIONS:
        if evaluated_boots := _select_boots(context, purpose):
            yield _build_release_summary(purpose, "the previous release", evaluated_boots, "no memory lost")


def _build_release_summary(
    purpose: TrialPurpose, release_name: str, evaluated_boots: Sequence[EvaluatedBoot], outcome: str
) -> PassSummary:
    store_count = len({evaluated_boot.initial_state.name for evaluated_boot in evaluated_boots})
    claim = f"{_RELEASE_CHECK_PREPOSITIONS[purpose]} {release_name}, on {format_count(store_count, 'store')}: {outcome}"
    return PassSummary(purpose, claim, _collect_coverage(evaluated_boots))


def _select_boots(context: CheckContext, check_id: str) -> list[EvaluatedBoot]:
    """Return the unrestricted boots whose deletions are reported under `check_id`."""
    return [boot for boot in context.iter_unrestricted_boots() if POLICY[boot.purpose]["deleted"].check_id == check_id]


def _collect_coverage(evaluated_boots: Sequence[EvaluatedBoot]) -> list[Coverage]:
    return [coverage for boot in evaluated_boots for coverage in get_witness_coverage(boot).values()]
