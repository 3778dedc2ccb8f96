"""Boot the built soul under any draft of its contract."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from verify.base.errors import InputError
from verify.base.text import format_exit_status
from verify.datamodel.hangs import describe_boot_hang
from verify.datamodel.history import History
from verify.datamodel.trial import InitialState, ProbeRoutes, Start, Stop, Trial
from verify.onboard.draft import ContractDraft
from verify.runner.cancellation import HangError
from verify.runner.runner import TrialRunner
from verify.runner.session import BootSession
from verify.runner.soul_build import SoulBuild
from verify.trials.baseline import build_window
from verify.trials.canaries import Canary
from verify.trials.initial_states import create_empty_state
from verify.trials.seeding import build_seeded_state, seed_canaries

_MAX_OUTPUT_LENGTH = 600  # taken from the end, where the cause of an exit is
_CLOCK_LAG_SECONDS = 86400  # trial boots advance their clocks, and must stay behind the real one


class DraftRunner:
    def __init__(self, soul_build: SoulBuild, report_progress: Callable[[str], None]) -> None:
        self._soul_build = soul_build
        self.report_progress = report_progress
        self.builtin_names = set(soul_build.source_facts.builtins)
        self.empty_state = create_empty_state(time.time() - _CLOCK_LAG_SECONDS)

    @property
    def source_path(self) -> Path:
        return Path(self._soul_build.contract.soul.source)

    def create_soul_build(self, draft: ContractDraft) -> SoulBuild:
        """Return the existing build, with `draft` as its contract."""
        build = self._soul_build
        contract = draft.to_contract(build.contract.file, build.contract.lock_file)
        return SoulBuild(contract, build.sandbox, build.artifacts, build.source_facts, build.source)

    def run_baseline_boot(self, soul_build: SoulBuild, initial_state: InitialState) -> History:
        """Boot, probe the routes, run the window and stop. Raise InputError if the soul does not become ready."""
        with TrialRunner(soul_build, Trial("trial", "ordinary", initial_state)) as runner:
            session = runner.launch_session(Start())
            session.wait_until_ready()
            history = runner.run_steps(ProbeRoutes(), build_window(soul_build.contract), Stop()).get_history()
        if not history.boots[0].is_ready:
            raise self.build_boot_error(session, f"was not ready: {history.boots[0].not_ready_reason}")
        return history

    def create_seeded_state(
        self, soul_build: SoulBuild, base_state: InitialState, canaries: Sequence[Canary]
    ) -> InitialState:
        result = seed_canaries(soul_build, base_state, canaries)
        if seeded_state := build_seeded_state("trial", result):
            return seeded_state
        reason = result.error
        if not reason and result.saved_dump:
            reason = result.saved_dump.error
        raise InputError(
            f"{soul_build.contract.runtime.path}: the gate cannot make a store with this runtime: {reason}"
        )

    def build_boot_error(self, session: BootSession, problem: str) -> InputError:
        """Return the error for `problem`, a phrase such as "was not ready". Raise HangError if a builtin hangs."""
        session.detect_hung_call()
        if session.hung_call:
            raise HangError(describe_boot_hang(session.hung_call))
        message = f"{self.source_path}: in a trial boot the soul {problem}"
        if (exit_status := session.process.exit_status) is not None:
            message += f" (it {format_exit_status(exit_status)})"
        message += ". If it needs a variable or a file, give it with --env NAME=VALUE or --file PATH=FILE."
        output = session.output.retained_output.strip()[-_MAX_OUTPUT_LENGTH:]
        if output and not session.trial.initial_state.is_private:
            message += f"\nIts last output:\n{output}"
        return InputError(message)
