"""Run a soul. The gate's trials, `init`, `recall` and the pytest fixture all use `TrialRunner`.

Invariants:
- All boots of a trial share one home directory, and the wall clock continues from one boot to the next.
- An action that the soul is in no state for, such as a request after it has exited, is skipped.
"""

import time
from contextlib import ExitStack
from typing import Any, Self, assert_never

from msgspec.structs import replace

from verify.contract.values import is_write_request
from verify.datamodel.history import Boot, History
from verify.datamodel.trial import (
    BeginStep,
    Kill,
    MoveClock,
    PassTime,
    ProbeRoutes,
    SendRequest,
    Start,
    Stop,
    Trial,
    TrialAction,
)
from verify.runner.boot_state import BootConfig
from verify.runner.home_directory import HomeDirectory
from verify.runner.mock_services import MockServices
from verify.runner.placeholders import build_initial_placeholders
from verify.runner.session import BootSession
from verify.runner.soul_build import SoulBuild
from verify.runner.steps import send_step

_SAVE_POLL_SECONDS = 60  # the virtual time between checks for a pending save
_RESTART_GAP_SECONDS = 1  # on the wall clock, between one boot and the next


def run_trial(soul_build: SoulBuild, trial: Trial, mock_services: MockServices | None = None) -> History:
    with TrialRunner(soul_build, trial, mock_services) as runner:
        return runner.run_steps(*trial.actions, Stop()).get_history()


class TrialRunner:
    """One home directory, and the boots on it."""

    def __init__(self, soul_build: SoulBuild, trial: Trial, mock_services: MockServices | None = None) -> None:
        self._soul_build = soul_build
        self._trial = trial
        self._next_boot_time = trial.initial_state.start_time  # on the wall clock
        self._is_launching_release = False
        self._resources = ExitStack()
        self.home_directory = HomeDirectory(soul_build, trial.initial_state)
        self._resources.callback(self.home_directory.release_workspace)
        self.mock_services = mock_services or MockServices(
            soul_build.contract,
            trial.initial_state.store,
            lambda: self.wall_clock_time,
            trial.answers_offline,
            model_name_candidates=soul_build.model_name_candidates,
        )
        self.session: BootSession | None = None
        # Each step adds the values that it saves.
        self.placeholder_values: dict[str, Any] = build_initial_placeholders(soul_build.contract, trial.initial_state)
        self._finished_boots: list[Boot] = []
        self._second_session: BootSession | None = None  # an instance that was started while `session` was running
        self._pending_steps: list[BeginStep] = []  # for the next boot
        self._clock_setback_seconds = 0.0
        self._is_scenario_aborted = False  # a step failed that later steps depend on
        self._unsaved_placeholders: set[str] = set()
        self._fingerprint_before_write: tuple[int, ...] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def wall_clock_time(self) -> float:
        """The time on the soul's wall clock. A mock service may read this during a launch, before `session` is set."""
        if self._is_launching_release:
            return time.time()
        return self.session.wall_clock_time if self.session else self._next_boot_time

    def get_history(self) -> History:
        """Return the finished boots, and the running boot up to its last dump."""
        boots = list(self._finished_boots)
        if self.session:
            boots.append(self.session.build_boot_record())
        return History(self._trial, boots)

    def run_steps(self, *actions: TrialAction) -> Self:
        for action in actions:
            if isinstance(action, SendRequest) and action.step.explore:
                self._restart_if_exited()
            self._run_action(action)
        return self

    def launch_session(self, start: Start) -> BootSession:
        """Launch the soul, without waiting until it is ready."""
        config = self._build_boot_config(start, pending_steps=tuple(self._pending_steps))
        self._pending_steps.clear()
        self._is_launching_release = start.program == "release"
        try:
            self.session = self._create_session(config)
        finally:
            self._is_launching_release = False
        return self.session

    def _run_action(self, action: TrialAction) -> None:
        match action:
            case Start():
                self._start_boot(action)
            case Stop():
                self._stop_sessions()
            case MoveClock():
                self._move_clock(action)
            case BeginStep():
                self._begin_step(action)
            case Kill():
                if self.session:
                    self.session.inject_kill()
            case _:
                if self.session and self.session.is_serving:
                    self._run_serving_action(self.session, action)

    def _run_serving_action(self, session: BootSession, action: ProbeRoutes | SendRequest | PassTime) -> None:
        match action:
            case ProbeRoutes():
                session.probe_routes()
            case SendRequest():
                self._send_request(session, action)
            case PassTime():
                self._pass_time(session, action)
            case _:
                assert_never(action)

    def _start_boot(self, start: Start) -> None:
        self._stop_sessions()
        if self._finished_boots and not _is_next_boot_needed(self._finished_boots[-1], start):
            return
        self._fingerprint_before_write = None
        self.launch_session(start).wait_until_ready()

    def _stop_sessions(self) -> None:
        """Stop the running instance, then the second instance if there is one."""
        while session := self.session:
            self._finished_boots.append(session.finish_boot())
            session.close()
            # The release executable runs in real time, which may be earlier than the trial's clock.
            earliest_time = self._next_boot_time if session.start.program == "release" else 0
            self._next_boot_time = max(session.wall_clock_time + _RESTART_GAP_SECONDS, earliest_time)
            self.session = self._second_session
            self._second_session = None
            if self.session:
                self.session.wait_until_ready()

    def _restart_if_exited(self) -> None:
        """Boot again if an earlier exploration request made the soul exit."""
        session = self.session
        if session and session.ready_at_ns and not session.is_alive and not session.injected_fault_names:
            self._start_boot(replace(session.start, name=f"boot {len(self._finished_boots) + 2}"))

    def _launch_second_instance(self) -> None:
        self._second_session = self._create_session(self._build_boot_config(Start("the second"), is_second=True))
        self._second_session.virtual_clock.wait_until_idle()

    def _create_session(self, config: BootConfig) -> BootSession:
        self.home_directory.switch_build(config.soul_build)
        session = BootSession(config)
        self._resources.callback(session.close)
        return session

    def _build_boot_config(
        self, start: Start, *, pending_steps: tuple[BeginStep, ...] = (), is_second: bool = False
    ) -> BootConfig:
        soul_build = self._soul_build.variants.get(start.program, self._soul_build)
        mock_services = self.mock_services
        if soul_build.contract.file != self._soul_build.contract.file:  # another release declares its own services
            mock_services = MockServices(
                soul_build.contract,
                self._trial.initial_state.store,
                lambda: self.wall_clock_time,
                model_name_candidates=soul_build.model_name_candidates,
                engram=self.mock_services.engram,
            )
        return BootConfig(
            soul_build=soul_build,
            trial=self._trial,
            start=start,
            home_directory=self.home_directory,
            mock_services=mock_services,
            initial_wall_clock_time=self.wall_clock_time,
            clock_setback_seconds=self._clock_setback_seconds,
            pending_steps=pending_steps,
            launch_second_instance=(lambda: None) if is_second else self._launch_second_instance,
            is_second_instance=is_second,
        )

    def _begin_step(self, action: BeginStep) -> None:
        if self.session:
            self.session.begin_step(action)
        else:
            self._pending_steps.append(action)

    def _move_clock(self, action: MoveClock) -> None:
        offset_seconds = action.seconds - self.wall_clock_time if action.is_absolute else action.seconds
        self._clock_setback_seconds = max(0, self._clock_setback_seconds - offset_seconds)
        if not self.session:
            self._next_boot_time += offset_seconds
        elif self.session.is_alive:
            self.session.step_wall_clock(offset_seconds, self._clock_setback_seconds)

    def _send_request(self, session: BootSession, action: SendRequest) -> None:
        """Send the step, unless its scenario was aborted or it needs a value that an earlier step failed to save.

        After an injected fault a step may correctly fail, so that does not abort the scenario.
        """
        step = action.step
        if action.step_number == 1:  # a new scenario
            self._is_scenario_aborted = False
        missing_placeholders = step.placeholders & (self._unsaved_placeholders - self.placeholder_values.keys())
        if not self._is_scenario_aborted and (step.explore or not missing_placeholders):
            fingerprint = self.home_directory.get_store_fingerprint()
            can_continue = send_step(session, action, self.placeholder_values)
            self._is_scenario_aborted = not (can_continue or session.injected_fault_names)
            if is_write_request(step.request) and session.has_memory_changed:
                self._fingerprint_before_write = fingerprint
        self._unsaved_placeholders |= step.save.keys() - self.placeholder_values.keys()

    def _pass_time(self, session: BootSession, action: PassTime) -> None:
        if action.requires_saved_store and self._is_save_pending():
            session.skip_window(action)
            return
        remaining_seconds = action.seconds
        # The heartbeat that saves a write may count ticks, so no tick is coalesced until the save has happened.
        if action.exact_wake_count:
            while remaining_seconds > 0 and self._is_save_pending() and session.is_window_complete:
                session.advance_time(PassTime(min(remaining_seconds, _SAVE_POLL_SECONDS)))
                remaining_seconds -= _SAVE_POLL_SECONDS
        session.advance_time(replace(action, seconds=max(remaining_seconds, 0)))

    def _is_save_pending(self) -> bool:
        """Return whether the store's file is unchanged since a request changed the soul's memory."""
        return self._fingerprint_before_write == self.home_directory.get_store_fingerprint()


def _is_next_boot_needed(previous_boot: Boot, start: Start) -> bool:
    has_timed_out = not (previous_boot.is_ready or previous_boot.injected_fault_names or previous_boot.has_exited_early)
    if has_timed_out:  # another boot would only cost another timeout
        return False
    if not start.is_conditional:
        return True
    return previous_boot.disk_dump.store is None or bool(previous_boot.other_file_digests)
