"""Run every trial, each as soon as its initial state exists.

The executor starts tasks in submission order, so a task may wait only for tasks that were submitted before it.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from itertools import product

from msgspec.structs import replace

from verify.base.run_resources import get_boot_concurrency, wait_for_result
from verify.contract.model import BootProfile, Scenario
from verify.datamodel.case import Case
from verify.datamodel.exploration import ExplorationResult
from verify.datamodel.history import History
from verify.datamodel.runtime_conformance import PositiveControl, SearchCoverage, SeedResult
from verify.datamodel.trial import InitialState
from verify.runner.soul_build import SoulBuild
from verify.runtime.nodes import Node, get_field_text
from verify.trials import baseline, canaries, deep
from verify.trials.initial_states import TrialStates, create_empty_state, extract_genesis_state, filter_canaries
from verify.trials.partial_run import select_checkable_histories
from verify.trials.positive_control import run_positive_control
from verify.trials.queue import HistoryFuture, TrialQueue
from verify.trials.scenarios import build_scenario_trial
from verify.trials.search_coverage import measure_search_coverage
from verify.trials.seeding import MAX_SEEDING_SECONDS
lazy from verify.trials.deep_schedule import queue_deep_trials

_CLOCK_MARGIN_SECONDS = 600 + 2 * MAX_SEEDING_SECONDS  # the boots' own time, and two rounds of seeding
# One more concurrent boot for each size that no snapshot exceeds. Boots on a small store mostly wait; boots on a large
# one would only compete for memory.
_EXTRA_BOOT_MAX_STORE_BYTES = (8 << 20, 64 << 20)
# Above the round numbers at which a runtime is likely to stop scanning.
_SEARCH_COVERAGE_NODE_COUNT = 1100
_DEEP_SEARCH_COVERAGE_NODE_COUNT = 5200


def run_trials(
    soul: SoulBuild, snapshots: Sequence[InitialState], is_deep: bool, progress: Callable[[str], None]
) -> Case:
    return TrialSchedule(soul, snapshots, is_deep, progress).run_trials()


class TrialSchedule:
    """One run of all trials. If `run_trials` raises, `build_partial_case` returns what had completed."""

    def __init__(
        self, soul: SoulBuild, snapshots: Sequence[InitialState], is_deep: bool, progress: Callable[[str], None]
    ) -> None:
        self._soul = soul
        self._contract = soul.contract
        self._snapshots = snapshots
        self._is_deep = is_deep
        self._report_progress = progress
        self._queue: TrialQueue
        self._control: Future[PositiveControl] = Future()
        self._search_coverage: Future[list[SearchCoverage]] = Future()
        self._window_futures: list[HistoryFuture] = []  # the baseline trials that may coalesce ticks

    def run_trials(self) -> Case:
        largest_bytes = max((len(state.data or b"") for state in self._snapshots), default=0)
        extra_boot_count = sum(largest_bytes <= limit for limit in _EXTRA_BOOT_MAX_STORE_BYTES)
        with self._soul.sandbox.run_resources.open_thread_pool(get_boot_concurrency(extra_boot_count)) as executor:
            self._queue = TrialQueue(self._soul, executor, self._report_progress)
            explorations = self._submit_all_trials()
            return self._build_case(self._queue.collect_histories(), self._search_coverage.result(), explorations)

    def build_partial_case(self) -> Case | None:
        """Return a case of the completed histories, or None without a positive control to calibrate the witnesses."""
        if not _has_result(self._control):
            return None
        queue = self._queue
        histories = select_checkable_histories(self._contract, queue.completed_histories, queue.submitted_trials)
        search_coverage = self._search_coverage.result() if _has_result(self._search_coverage) else []
        return self._build_case(histories, search_coverage, [])

    def _build_case(
        self, histories: list[History], search_coverage: list[SearchCoverage], explorations: list[ExplorationResult]
    ) -> Case:
        return Case(
            subject=self._soul.subject,
            positive_control=self._control.result(),
            histories=histories,
            snapshots=list(self._snapshots),
            seed_results=self._queue.seed_results,
            search_coverage=search_coverage,
            explorations=explorations,
            is_deep=self._is_deep,
        )

    def _submit_all_trials(self) -> list[ExplorationResult]:
        queue = self._queue
        # Genesis ends in the past, so that no node that it creates is newer than the real clock of a later boot.
        window_seconds = baseline.build_window(self._contract).seconds
        empty_state = create_empty_state(time.time() - window_seconds - _CLOCK_MARGIN_SECONDS)
        genesis = queue.submit_trial(baseline.build_genesis_trial(self._contract, empty_state, None))
        self._control = queue.executor.submit(run_positive_control, self._soul)
        node_count = _DEEP_SEARCH_COVERAGE_NODE_COUNT if self._is_deep else _SEARCH_COVERAGE_NODE_COUNT
        self._search_coverage = queue.executor.submit(measure_search_coverage, self._soul, node_count)
        seed_futures = [
            queue.executor.submit(queue.seed_state, state, self._build_canaries(state)) for state in self._snapshots
        ]
        self._submit_unseeded_trials(empty_state)
        queue.genesis_histories = wait_for_result(genesis)
        states = self._collect_states(empty_state, seed_futures)
        if not states:
            return []
        self._submit_seeded_trials(states)
        return queue_deep_trials(queue, states) if self._is_deep else []

    def _submit_unseeded_trials(self, empty_state: InitialState) -> None:
        queue = self._queue
        for profile in queue.profiles:
            if profile:
                queue.submit_trial(baseline.build_genesis_trial(self._contract, empty_state, profile))
            queue.submit_trial(baseline.build_production_trial(self._contract, empty_state, profile))
            for state in self._snapshots:
                trials = baseline.build_snapshot_trials(self._contract, state, profile)
                self._window_futures += queue.submit_trials(trials)

    def _collect_states(
        self, empty_state: InitialState, seed_futures: Sequence[Future[SeedResult]]
    ) -> TrialStates | None:
        """Seed the genesis store and wait for the seeded snapshots. Return None if genesis could not be seeded."""
        queue = self._queue
        seeded_genesis = self._seed_genesis_state()
        seeded_snapshots = []
        for snapshot, future in zip(self._snapshots, seed_futures, strict=True):
            if state := queue.register_seeded_state(f"{snapshot.name} and canaries", wait_for_result(future)):
                seeded_snapshots.append(state)
        if not seeded_genesis:
            return None
        snapshot_node_count = max((len(state.store.nodes) for state in self._snapshots), default=0)
        get_large_state = cache(partial(deep.build_large_state, self._soul, seeded_genesis, snapshot_node_count))
        return TrialStates(empty_state, seeded_genesis, seeded_snapshots or [seeded_genesis], get_large_state)

    def _seed_genesis_state(self) -> InitialState | None:
        queue = self._queue
        boot = queue.genesis_histories[0].boots[0]
        if not boot.is_ready:
            return None
        base = extract_genesis_state(boot)
        result = queue.seed_state(base, self._build_canaries(base), verify_reload=True)
        return queue.register_seeded_state("canaries", result)

    def _submit_seeded_trials(self, states: TrialStates) -> None:
        """Submit the longest trials first, so that no processor is idle for long at the end."""
        queue = self._queue
        settings = list(product(states.primary_states, queue.profiles))
        if self._is_deep:
            queue.submit_trials(deep.build_long_day_trial(self._contract, *setting) for setting in settings)
        self._submit_canary_trials(states.seeded_genesis)
        for scenario in self._contract.scenario:
            self._submit_scenario_trials(scenario, states)
        for setting in settings:
            queue.submit_task(partial(self._run_tick_coverage, *setting))
        self._submit_key_quoting_trials(states.seeded_genesis)
        is_log_on_stdout = any(stream == "stdout" for stream, _ in self._control.result().log_lines)
        for profile in queue.profiles:
            queue.submit_trial(baseline.build_release_trial(states.seeded_genesis, profile, is_log_on_stdout))

    def _submit_canary_trials(self, state: InitialState) -> None:
        for profile in self._queue.profiles:
            if self._snapshots:
                trials = [baseline.build_single_boot_trial(self._contract, state, "", "ordinary", profile)]
            else:
                trials = list(baseline.build_snapshot_trials(self._contract, state, profile))
            trials.append(baseline.build_immediate_restart_trial(self._contract, state, profile))
            self._window_futures += self._queue.submit_trials(trials)

    def _submit_scenario_trials(self, scenario: Scenario, states: TrialStates) -> None:
        queue = self._queue
        match scenario.store:
            case "whole":
                scenario_states = states.primary_states
            case "miniature":
                scenario_states = [queue.get_miniature(state) for state in states.primary_states]
            case "large":
                scenario_states = [states.get_large_state()]
        for state, profile in product(scenario_states, queue.profiles):
            trial = build_scenario_trial(self._contract, scenario, state, profile)
            if scenario.store == "large":
                trial = replace(trial, slowdown_factor=deep.SLOWDOWN_FACTOR)
            queue.submit_trial(trial)

    def _submit_key_quoting_trials(self, base: InitialState) -> None:
        queue = self._queue
        base = filter_canaries(base, lambda node: not _is_near_match(node))
        quoting_canaries = canaries.build_key_quoting_canaries(self._contract, self._soul.subject.audit)
        if state := queue.register_seeded_state("canaries", queue.seed_state(base, quoting_canaries, "quoted")):
            queue.submit_trials(
                baseline.build_single_boot_trial(self._contract, state, "quoting the keys", "quoted", profile)
                for profile in queue.profiles
            )

    def _run_tick_coverage(self, state: InitialState, profile: BootProfile | None) -> list[History]:
        """Run every tick for the baseline trials of `profile`, on one miniature that has each kind of node."""
        histories = [history for future in self._window_futures for history in future.result()]
        return self._queue.run_tick_coverage(
            [history for history in histories if history.trial.profile == profile],
            miniature_template=baseline.build_two_boot_trial(self._contract, state, profile),
            full_store_template=baseline.build_single_boot_trial(self._contract, state, "", "losses_only", profile),
        )

    def _build_canaries(self, base: InitialState) -> list[canaries.Canary]:
        window = deep.build_day_window(self._contract) if self._is_deep else baseline.build_window(self._contract)
        return canaries.build_canaries(
            self._contract,
            self._soul.subject.audit,
            base.store,
            window.seconds + 2 * _CLOCK_MARGIN_SECONDS,
            limit_near_matches=base.is_private and not self._is_deep,
        )


def _is_near_match(node: Node) -> bool:
    return get_field_text(node, "label").startswith(canaries.NEAR_MATCH_LABEL_PREFIX)


def _has_result[T](future: Future[T]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
