"""Run trials on an executor, and create the initial states that they need."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from functools import partial

from msgspec.structs import replace

from verify.base.run_resources import wait_for_result
from verify.contract.model import BootProfile
from verify.datamodel.hangs import describe_boot_hang
from verify.datamodel.history import History
from verify.datamodel.runtime_conformance import SeedResult
from verify.datamodel.trial import InitialState, Trial
from verify.datamodel.trial_kinds import TrialPurpose
from verify.runner.runner import run_trial
from verify.runner.soul_build import SoulBuild
from verify.runtime.nodes import Node, get_field_text
from verify.trials import tick_coverage
from verify.trials.canaries import Canary
from verify.trials.derived_trials import derive_trials
from verify.trials.initial_states import build_miniature, filter_canaries
from verify.trials.seeding import build_seeded_state, seed_canaries

type HistoryFuture = Future[list[History]]

_MIN_LONG_CONTENT_LENGTH = 50_000  # below the length of the long-text canary


class TrialQueue:
    def __init__(self, soul: SoulBuild, executor: Executor, progress: Callable[[str], None]) -> None:
        self.soul = soul
        self.executor = executor
        self.profiles: list[BootProfile | None] = [None, *soul.contract.boot.profile]
        self.seed_results: list[SeedResult] = []
        self.genesis_histories: list[History] = []
        # These two are read only after an error, when `collect_histories` cannot return.
        self.submitted_trials: list[Trial] = []
        self.completed_histories: list[History] = []
        self._report_progress = progress
        self._futures: list[HistoryFuture] = []
        self._miniatures: dict[tuple[object, ...], InitialState] = {}
        self._miniature_lock = threading.Lock()

    def submit_trial(self, trial: Trial) -> HistoryFuture:
        self.submitted_trials.append(trial)
        return self.submit_task(partial(self.run_with_derived_trials, trial))

    def submit_trials(self, trials: Iterable[Trial]) -> list[HistoryFuture]:
        return [self.submit_trial(trial) for trial in trials]

    def submit_task(self, task: Callable[[], list[History]]) -> HistoryFuture:
        future = self.executor.submit(task)
        self._futures.append(future)
        return future

    def collect_histories(self) -> list[History]:
        """Wait for every task, and return the histories in submission order."""
        return [history for future in self._futures for history in wait_for_result(future)]

    def run_with_derived_trials(self, trial: Trial) -> list[History]:
        """Run `trial`, the trials derived from it and any tick coverage trials that it needs."""
        self._report_progress(f"booting {trial.name}")
        histories = self._run_recursively(trial)
        is_windowed_scenario = trial.scenario_name and not trial.replay_steps and trial.kind.is_baseline
        if is_windowed_scenario or trial.kind.runs_full_day:
            histories += self.run_tick_coverage(histories[:1], trial, trial, self.genesis_histories)
        return histories

    def run_tick_coverage(
        self,
        histories: Sequence[History],
        miniature_template: Trial,
        full_store_template: Trial,
        covered_histories: Sequence[History] = (),
    ) -> list[History]:
        """Run every tick, if `histories` coalesced some. Code that ran in `covered_histories` needs no more trials."""
        if not tick_coverage.has_coalesced_ticks(self.soul.contract, histories):
            return []
        required_ids = tick_coverage.find_ids_modified_by_requests(histories)
        miniature = self.get_miniature(
            miniature_template.initial_state, omit_long_texts=True, required_ids=required_ids
        )
        results = self._run_recursively(tick_coverage.build_miniature_tick_trial(miniature_template, miniature))
        covered = (*histories, *covered_histories)
        for trial in tick_coverage.build_full_store_tick_trials(full_store_template, results[0], covered):
            history = run_trial(self.soul, trial)
            self.completed_histories.append(history)
            results.append(history)
        return results

    def get_miniature(
        self, state: InitialState, omit_long_texts: bool = False, required_ids: frozenset[str] = frozenset()
    ) -> InitialState:
        """Return a cached miniature. `omit_long_texts` is for trials that search or save thousands of times."""
        with self._miniature_lock:
            key = (state.digest, omit_long_texts, required_ids)
            if key not in self._miniatures:
                miniature = build_miniature(state, self.soul.subject.executable, required_ids)
                if omit_long_texts:
                    miniature = filter_canaries(miniature, _has_short_content)
                self._miniatures[key] = replace(miniature, size="miniature")
            return replace(self._miniatures[key], name=f"{state.name} in miniature", snapshot_file=state.snapshot_file)

    def seed_state(
        self,
        base: InitialState,
        canaries: Sequence[Canary],
        purpose: TrialPurpose = "ordinary",
        verify_reload: bool = False,
    ) -> SeedResult:
        self._report_progress(f"seeding canaries in {base.name}")
        return seed_canaries(self.soul, base, canaries, purpose, verify_reload)

    def register_seeded_state(
        self, name: str, result: SeedResult, substitutions: dict[str, str] | None = None
    ) -> InitialState | None:
        """Record `result` for the checker, and return the state that it saved, if any."""
        self.seed_results.append(result)
        return build_seeded_state(name, result, substitutions)

    def _run_recursively(self, trial: Trial) -> list[History]:
        history = run_trial(self.soul, trial)
        for boot in history.boots:
            if boot.hung_call and trial.kind.is_baseline:
                raise self.soul.cancellation.cancel(replace(describe_boot_hang(boot.hung_call), boots=(boot.name,)))
        self.completed_histories.append(history)
        histories = [history]
        for derived_trial in derive_trials(self.soul.contract, history):
            histories += self._run_recursively(derived_trial)
        return histories


def _has_short_content(node: Node) -> bool:
    return len(get_field_text(node, "content")) < _MIN_LONG_CONTENT_LENGTH
