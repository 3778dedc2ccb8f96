"""Submit the trials of `--deep`, the longest first."""

from collections.abc import Iterable
from concurrent.futures import Future

from verify.base.run_resources import wait_for_result
from verify.contract.model import BootProfile, Step
from verify.datamodel.exploration import ExplorationResult
from verify.datamodel.history import History
from verify.datamodel.trial import InitialState
from verify.trials import baseline, canaries, deep, fault_injection, long_running
from verify.trials.explore.campaign import ExplorationCampaign
from verify.trials.initial_states import TrialStates
from verify.trials.queue import TrialQueue
from verify.trials.scenarios import has_fault_or_clock_change
from verify.trials.seeding import build_seeded_state
from verify.trials.workload import Workload, build_declared_workloads, build_inferred_workloads, find_repeatable_write


def queue_deep_trials(queue: TrialQueue, states: TrialStates) -> list[ExplorationResult]:
    state = states.primary_states[0]
    futures = [queue.executor.submit(_run_discovery, queue, state, profile) for profile in queue.profiles]
    _queue_trigger_trials(queue, states, futures[0])
    campaigns = [wait_for_result(future) for future in futures]
    for campaign in campaigns:
        queue.submit_trials(campaign.build_trials())
        queue.submit_task(campaign.histories.copy)
    return [campaign.build_result() for campaign in campaigns]


def _run_discovery(queue: TrialQueue, state: InitialState, profile: BootProfile | None) -> ExplorationCampaign:
    campaign = ExplorationCampaign(queue.soul, state, profile)
    queue.completed_histories.extend(campaign.histories)
    return campaign


def _queue_trigger_trials(queue: TrialQueue, states: TrialStates, campaign: Future[ExplorationCampaign]) -> None:
    """Submit every deep trial except those of exploration."""
    miniature = queue.get_miniature(states.primary_states[0])
    short_text_miniature = queue.get_miniature(states.primary_states[0], omit_long_texts=True)
    trace_runs = _run_trace_trials(queue, build_declared_workloads(queue.soul.contract), miniature)
    for profile in queue.profiles:
        queue.submit_trials(long_running.build_calendar_trials(trace_runs[0], short_text_miniature, profile))
    contract = queue.soul.contract
    queue.submit_task(
        lambda: queue.run_with_derived_trials(deep.build_large_store_trial(contract, states.get_large_state()))
    )
    _queue_sanitized_trials(queue, states)
    _queue_edge_case_text_trials(queue, states.seeded_genesis)
    _queue_doubled_snapshot_trial(queue, states)
    inferred_writes = list(wait_for_result(campaign).iter_write_sequences())
    _queue_fault_trials(queue, states.seeded_genesis, miniature, trace_runs, inferred_writes)


def _queue_sanitized_trials(queue: TrialQueue, states: TrialStates) -> None:
    contract = queue.soul.contract
    for state in (states.empty_state, *states.primary_states):
        queue.submit_trials(deep.build_sanitized_trial(contract, state, profile) for profile in queue.profiles)
    for scenario in contract.scenario:
        if not has_fault_or_clock_change(scenario.step):
            queue.submit_trial(deep.build_sanitized_scenario_trial(contract, scenario, states.primary_states[0]))


def _queue_edge_case_text_trials(queue: TrialQueue, base: InitialState) -> None:
    contract = queue.soul.contract
    result = queue.seed_state(base, canaries.build_edge_case_canaries(), "edge_case_text")
    if state := queue.register_seeded_state("edge-case texts", result, canaries.ESCAPE_SUBSTITUTIONS):
        queue.submit_trial(baseline.build_single_boot_trial(contract, state, "", "edge_case_text"))
    if state := build_seeded_state("a text that contains NUL", result, canaries.NUL_SUBSTITUTIONS):
        queue.submit_trial(baseline.build_single_boot_trial(contract, state, "", "nul"))


def _queue_doubled_snapshot_trial(queue: TrialQueue, states: TrialStates) -> None:
    largest = max(states.primary_states, key=lambda state: len(state.data or b""))
    padding = deep.build_padding_canaries(len(largest.data or b""))
    if not (padding and largest.is_private):
        return
    if state := queue.register_seeded_state("twice the snapshot", queue.seed_state(largest, padding, "large")):
        queue.submit_trial(deep.build_large_store_trial(queue.soul.contract, state))


def _run_trace_trials(queue: TrialQueue, workloads: Iterable[Workload], miniature: InitialState) -> list[History]:
    trials = [
        fault_injection.build_trace_trial(workload, miniature, profile)
        for workload in workloads
        for profile in queue.profiles
    ]
    return [wait_for_result(future)[0] for future in queue.submit_trials(trials)]


def _queue_fault_trials(
    queue: TrialQueue,
    seeded_genesis: InitialState,
    miniature: InitialState,
    declared_trace_runs: list[History],
    inferred_writes: list[list[Step]],
) -> None:
    contract = queue.soul.contract
    calibration = queue.executor.submit(find_repeatable_write, queue.soul, miniature, inferred_writes)
    inferred_workloads = build_inferred_workloads(contract, inferred_writes)
    trace_runs = declared_trace_runs + _run_trace_trials(queue, inferred_workloads, miniature)
    build_write = wait_for_result(calibration)
    for profile in queue.profiles:
        queue.submit_trial(long_running.build_generations_trial(miniature, profile, build_write))
        queue.submit_trial(long_running.build_clock_setback_trial(contract, seeded_genesis, profile, build_write))
    queue.submit_trial(deep.build_damaged_store_trial(contract, seeded_genesis, build_write(0)))
    queue.submit_trials(fault_injection.build_outage_trials(contract, trace_runs, build_write))
    queue.submit_trials(fault_injection.build_disk_fault_trials(queue.soul.subject, trace_runs, build_write))
