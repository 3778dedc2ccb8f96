"""Run the previous release, this build, the previous release and this build on one home directory, with writes in each.

Each such trial has a control in which the previous release runs every boot, which shows what it loses by itself.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import product

from msgspec.structs import replace

from verify.base.run_resources import get_boot_concurrency
from verify.contract.model import BootProfile, Contract, Step
from verify.contract.values import is_write_request, parse_duration
from verify.datamodel.case import Case, RollbackHistories
from verify.datamodel.history import History
from verify.datamodel.runtime_conformance import SeedResult
from verify.datamodel.trial import InitialState, ProbeRoutes, ProgramVariant, SendRequest, Start, TrialAction
from verify.runner.runner import run_trial
from verify.runner.soul_build import SoulBuild
from verify.store.compare import compare_stores
from verify.trials.baseline import build_trial, build_window
from verify.trials.canaries import build_canaries
from verify.trials.initial_states import create_empty_state, extract_genesis_state
from verify.trials.positive_control import run_positive_control
from verify.trials.seeding import MAX_SEEDING_SECONDS, build_seeded_state, seed_canaries
lazy from verify.trials.explore.campaign import ExplorationCampaign
lazy from verify.trials.workload import find_repeatable_write

type RequestSequence = list[SendRequest]

_ALTERNATING_BOOT_COUNT = 4


def run_rollbacks(
    previous: SoulBuild,
    current: SoulBuild,
    snapshots: Sequence[InitialState],
    progress: Callable[[str], None],
    record_error: Callable[[Exception], None],
) -> tuple[Case, list[RollbackHistories]]:
    """Return the case of the previous release alone, and the histories of the two releases in alternation.

    An error in a single-write trial goes to `record_error`, since the other histories can be checked without it.
    """
    previous.variants["observed"] = current
    previous.fixtures = current.fixtures | previous.fixtures
    runner = _RollbackRunner(previous, current, progress)
    with previous.sandbox.run_resources.open_thread_pool(get_boot_concurrency()) as executor:
        control = executor.submit(run_positive_control, previous)
        bases = [*snapshots, runner.run_genesis()]
        seed_results = list(executor.map(runner.seed_state, bases))
        # If the previous release cannot seed a store, its boots on the unseeded store show why.
        pairs = zip(bases, seed_results, strict=True)
        states = [build_seeded_state(base.name, result) or base for base, result in pairs]
        writes = runner.find_writes(states[-1])
        rollbacks = runner.run_alternations(executor, states)
        genesis_rollback = rollbacks[len(snapshots)]
        # After a boot that neither became ready nor exited, each further trial would only cost a timeout.
        if all(boot.is_ready or boot.has_exited_early for boot in genesis_rollback.alternating_history.boots):
            histories = []
            try:
                for pair in executor.map(
                    lambda write: runner.run_single_write(states[-1], *write), enumerate(writes, 1)
                ):
                    histories.append(pair)
            except Exception as error:
                record_error(error)
            rollbacks[len(snapshots)] = replace(genesis_rollback, single_write_histories=histories)
    case = Case(subject=previous.subject, positive_control=control.result(), histories=[], seed_results=seed_results)
    return case, rollbacks


class _RollbackRunner:
    def __init__(self, previous: SoulBuild, current: SoulBuild, progress: Callable[[str], None]) -> None:
        self._previous = previous
        self._current = current
        self._report_progress = progress
        self._inferred_writes: list[RequestSequence] = []

    def run_genesis(self) -> InitialState:
        actions = (_build_start("", "previous"), ProbeRoutes(), build_window(self._previous.contract))
        history = self._run_actions(create_empty_state(time.time()), "by the previous release", None, *actions)
        return extract_genesis_state(history.boots[0])

    def seed_state(self, base: InitialState) -> SeedResult:
        """Seed `base` through the previous runtime, so that the store is in the format that it saves."""
        previous = self._previous
        window_seconds = max(parse_duration(soul.contract.boot.window) for soul in (previous, self._current))
        total_seconds = _ALTERNATING_BOOT_COUNT * (window_seconds + MAX_SEEDING_SECONDS)
        canaries = build_canaries(previous.contract, previous.source_facts.audit, base.store, total_seconds)
        return seed_canaries(previous, base, canaries)

    def find_writes(self, state: InitialState) -> list[RequestSequence]:
        """Return the current contract's writes. If it has none, infer one on `state`, which every boot then sends."""
        if writes := _extract_shortest_writes(_select_scenarios(self._current.contract)):
            return writes
        self._inferred_writes = _infer_writes(self._current, state)
        return _extract_shortest_writes(self._inferred_writes)

    def run_alternations(self, executor: Executor, states: Sequence[InitialState]) -> list[RollbackHistories]:
        """Run each of `states`, whose last is genesis. Then run each profile on the snapshots, or else on genesis."""
        profiles = _iter_shared_profiles(self._previous.contract, self._current.contract)
        settings: list[tuple[InitialState, BootProfile | None]] = [(state, None) for state in states]
        settings += product(states[:-1] or states, profiles)
        futures = [
            (executor.submit(self._run_control, *setting), executor.submit(self._run_alternation, *setting))
            for setting in settings
        ]
        return [RollbackHistories(control.result(), alternation.result()) for control, alternation in futures]

    def run_single_write(
        self, state: InitialState, write_number: int, write: RequestSequence
    ) -> tuple[History, History | None]:
        """Roll back right after `write`, since a later save may merge a journal into the store.

        If a node is then missing, also run a plain restart, which shows whether the rollback was the cause.
        """
        qualifier = f"two releases, write {write_number}"
        write_actions: tuple[TrialAction, ...] = (_build_start("upgraded"), *write)
        rollback_actions = (_build_start("rolled back", "previous"), _build_start("upgraded again"))
        history = self._run_actions(state, qualifier, None, *write_actions, *rollback_actions)
        dumps = [boot.dumps for boot in history.boots[:2]]
        changes = compare_stores(dumps[0][-1], dumps[1][0]) if len(dumps) == 2 and all(dumps) else []
        if all(self._previous.contract.has_matching_forget_rule(change.node) for change in changes):
            return history, None
        control = self._run_actions(state, f"{qualifier}, control", None, *write_actions, _build_start("restarted"))
        return history, control

    def _run_control(self, state: InitialState, profile: BootProfile | None) -> History:
        actions = self._build_three_boots("restarted", "previous")
        return self._run_actions(state, "previous release alone", profile, *actions)

    def _run_alternation(self, state: InitialState, profile: BootProfile | None) -> History:
        actions = (*self._build_three_boots("upgraded", "observed"), _build_start("upgraded again"), ProbeRoutes())
        return self._run_actions(state, "two releases", profile, *actions)

    def _run_actions(
        self, state: InitialState, qualifier: str, profile: BootProfile | None, *actions: TrialAction
    ) -> History:
        trial = build_trial(state, qualifier, "rollback", profile, *actions)
        self._report_progress(f"booting {trial.name}")
        return run_trial(self._previous, trial)

    def _build_three_boots(self, middle_name: str, middle_program: ProgramVariant) -> tuple[TrialAction, ...]:
        return (
            *self._build_boot("before", "previous", self._previous.contract),
            *self._build_boot(middle_name, middle_program, self._current.contract),
            *self._build_boot("rolled back", "previous", self._previous.contract),
        )

    def _build_boot(self, name: str, program: ProgramVariant, contract: Contract) -> tuple[TrialAction, ...]:
        scenarios = _select_scenarios(contract) or _select_scenarios(self._current.contract)
        requests = [request for sequence in (*scenarios, *self._inferred_writes) for request in sequence]
        return _build_start(name, program), ProbeRoutes(), *requests, build_window(contract)


def _build_start(name: str, program: ProgramVariant = "observed") -> Start:
    """Return a Start without EG_DIAG, since the two runtimes may log FORGET in different formats."""
    return Start(name, program, eg_diag=False)


def _iter_shared_profiles(previous: Contract, current: Contract) -> Iterator[BootProfile]:
    """Yield the profiles of `current`, except a new one that moves the store to an engram server."""
    previous_names = {profile.name for profile in previous.boot.profile}
    for profile in current.boot.profile:
        if profile.name in previous_names or not any("{engram}" in value for value in profile.env.values()):
            yield profile


def _select_scenarios(contract: Contract) -> list[RequestSequence]:
    """Return the scenarios of plain requests. One that may empty the store would leave nothing to lose."""
    return [
        _convert_steps_to_requests(scenario.step)
        for scenario in contract.scenario
        if all(_is_bounded_request(contract, step) for step in scenario.step)
    ]


def _is_bounded_request(contract: Contract, step: Step) -> bool:
    if not step.request or step.has_injected_fault or step.meanwhile:
        return False
    rules = (*step.forget, *contract.get_request_forget_rules(step.request))
    return all(rule.ids or rule.max is not None for rule in rules)


def _infer_writes(soul: SoulBuild, state: InitialState) -> list[RequestSequence]:
    """Explore the routes, and return at most one write that adds a node and changes nothing else."""
    if not state.data:
        return []
    candidates = list(ExplorationCampaign(soul, state, None).iter_write_sequences())
    steps = find_repeatable_write(soul, state, candidates)(0)
    return [_convert_steps_to_requests(steps)] if steps else []


def _convert_steps_to_requests(steps: Sequence[Step]) -> RequestSequence:
    return [SendRequest(step, step_number) for step_number, step in enumerate(steps, 1)]


def _extract_shortest_writes(scenarios: Sequence[RequestSequence]) -> list[RequestSequence]:
    """Return, for each distinct write request, the shortest scenario prefix that ends with it."""
    prefixes = [requests[: index + 1] for requests in scenarios for index in range(len(requests))]
    writes = [prefix for prefix in prefixes if is_write_request(prefix[-1].step.request)]
    longest_first = sorted(writes, key=len, reverse=True)
    return list({prefix[-1].step.request: prefix for prefix in longest_first}.values())
