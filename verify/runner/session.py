"""One boot of a soul: its process, its requests and its witnesses.

Invariants:
- A `BootSession` is created already launched. `finish_boot` stops the process, and `close` releases its resources.
- Its state is private: other modules read properties and call methods.
- Every interval ends with an attempt to dump memory, and no fault is injected during a dump.
"""

import secrets
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from verify.contract.model import ForgetRule, Route
from verify.contract.values import extract_credentials, parse_duration, parse_request
from verify.datamodel.hangs import HungCall
from verify.datamodel.history import Boot, HttpExchange, Interval, SentRequest
from verify.datamodel.trial import BeginStep, PassTime, Start, Trial
from verify.runner.boot_recorder import BootRecorder
from verify.runner.boot_state import BootConfig, BootState
from verify.runner.fault_injector import FaultInjector
from verify.runner.home_directory import HomeDirectory
from verify.runner.launch import LaunchedProgram, launch_program
from verify.runner.output import OutputScanner
from verify.runner.readiness import NotReadyError, wait_for_listener, wait_for_ready_response
from verify.runner.soul_build import SoulBuild
from verify.runner.system_load import get_load_factor
from verify.runner.tap import ProbeCommand
from verify.runner.timeout_monitor import TimeoutMonitor, compute_base_timeout
from verify.runner.virtual_clock import VirtualClock
from verify.runner.wall_clock_steps import try_wall_clock_steps
from verify.runtime.builtins import SAVE_BUILTIN
from verify.sandbox.process import SandboxedProcess
lazy from verify.runner.http_client import send_http_request

_WINDOW_MARGIN_SECONDS = 2.5  # so that a heartbeat that is due exactly at the end of a window always runs
# Two paths of different lengths show which parts of a "not found" response vary with the request.
_UNKNOWN_PATH_TOKEN_BYTES = (6, 9)


class BootSession:
    def __init__(self, config: BootConfig) -> None:
        """Launch the soul, without waiting until it is ready."""
        contract = config.soul_build.contract
        self._config = config
        self._dump_path_prefix = f"{config.home_directory.workspace.tmp_path}/gate-{secrets.token_hex(4)}"
        self._host_port = 0
        self._is_dump_current = False
        self._state = _create_boot_state(config)
        self._fault_injector = FaultInjector(
            contract, config.mock_services.router, self._dump_path_prefix, config.launch_second_instance
        )
        with ExitStack() as resources:
            resources.callback(self._fault_injector.clear_outages)
            self._program = self._launch_program(resources)
            self._virtual_clock = VirtualClock(
                self._program, compute_base_timeout(config), parse_duration(contract.boot.tick), get_load_factor()
            )
            self._resources = resources.pop_all()
        self._virtual_clock.set_hang_outage(self._fault_injector.has_hang_outage)
        self._monitor = TimeoutMonitor(config, self._program, self._virtual_clock, self._fault_injector)
        self._recorder = BootRecorder(config, self._state, self._program, self._virtual_clock, self._fault_injector)

    def close(self) -> None:
        self._resources.close()

    @property
    def soul_build(self) -> SoulBuild:
        return self._config.soul_build

    @property
    def trial(self) -> Trial:
        return self._config.trial

    @property
    def start(self) -> Start:
        return self._config.start

    @property
    def home_directory(self) -> HomeDirectory:
        return self._config.home_directory

    @property
    def process(self) -> SandboxedProcess:
        return self._program.process

    @property
    def output(self) -> OutputScanner:
        return self._program.output

    @property
    def virtual_clock(self) -> VirtualClock:
        return self._virtual_clock

    @property
    def launch_time(self) -> float:
        return self._state.launch_time

    @property
    def ready_at_ns(self) -> int:
        return self._state.ready_at_ns

    @property
    def wall_clock_time(self) -> float:
        return self._recorder.wall_clock_time

    @property
    def intervals(self) -> Sequence[Interval]:
        return self._recorder.intervals

    @property
    def unknown_path_probes(self) -> Sequence[HttpExchange]:
        return self._state.unknown_path_probes

    @property
    def hung_call(self) -> HungCall | None:
        return self._monitor.hung_call

    @property
    def injected_fault_names(self) -> str:
        return self._fault_injector.injected_fault_names

    @property
    def is_alive(self) -> bool:
        return not self._monitor.has_exited()

    @property
    def is_serving(self) -> bool:
        return bool(self.ready_at_ns) and self.is_alive

    @property
    def is_dump_current(self) -> bool:
        """Whether no request was sent and no time was passed since the last memory dump."""
        return self._is_dump_current

    @property
    def is_window_complete(self) -> bool:
        """Whether the soul is running and its clock has covered all the time requested so far."""
        covered_seconds = self._virtual_clock.elapsed_seconds - self._state.window_start_seconds
        return self.is_alive and covered_seconds >= self._state.requested_window_seconds

    @property
    def has_memory_changed(self) -> bool:
        """Whether the last two intervals' memory dumps differ. True if either is missing."""
        digests = [interval.memory_dump.digest for interval in self.intervals[-2:] if interval.memory_dump]
        return len(digests) < 2 or digests[0] != digests[1]

    @property
    def base_timeout_seconds(self) -> float:
        """The timeout for a request or a wait on an idle machine."""
        return self._monitor.base_timeout_seconds

    def set_base_timeout(self, timeout_seconds: float) -> None:
        self._monitor.base_timeout_seconds = timeout_seconds

    def get_timeout_seconds(self) -> float:
        """Return `base_timeout_seconds`, scaled by the machine's current load."""
        return self._monitor.get_timeout_seconds()

    def wait_until(self, condition: Callable[[], object]) -> bool:
        """Wait until `condition` is true, the process exits or the timeout expires. Return the final `condition`."""
        return self._monitor.wait_until(condition)

    def detect_hung_call(self) -> None:
        """After a timeout, set `hung_call` and kill the soul if a builtin does not return."""
        self._monitor.detect_hung_call()

    def wait_until_ready(self) -> None:
        """Wait for a response on the ready path. On failure, `ready_at_ns` stays 0 and the reason is recorded."""
        state = self._state
        try:
            self._host_port = wait_for_listener(self)
            if self.start.program == "release":
                state.running_sha256 = self.process.hash_running_executable()
            exchange = wait_for_ready_response(self)
        except NotReadyError as error:
            self.detect_hung_call()
            state.not_ready_reason = f"{self.hung_call.name} did not return" if self.hung_call else str(error)
            return
        state.route_probes.append(replace(exchange, route=Route(exchange.route.request)))
        if self.start.traces_comparisons:
            self._virtual_clock.send_probe_command(ProbeCommand.TRACE_COMPARISONS, 1)
        state.ready_at_ns = time.monotonic_ns()
        state.not_ready_reason = ""
        state.window_start_seconds = self._virtual_clock.elapsed_seconds

    def open_connection(self) -> socket.socket:
        return self._monitor.open_connection(self._host_port)

    def send_request(self, route: Route, on_sent: Callable[[], object] = lambda: None) -> HttpExchange:
        self._is_dump_current = False
        return self.perform_exchange(route, on_sent)

    def perform_exchange(self, route: Route, on_sent: Callable[[], object] = lambda: None) -> HttpExchange:
        """Send `route` as `send_request` does, but leave `is_dump_current` unchanged."""
        start_time = time.monotonic()
        timeout_seconds = self.get_timeout_seconds()
        exchange = send_http_request(route, self.open_connection, self.soul_build.port, timeout_seconds, on_sent)
        if exchange.error and time.monotonic() - start_time >= self.base_timeout_seconds:
            self.detect_hung_call()
        return exchange

    def record_sent_requests(self, sent_requests: Iterable[SentRequest]) -> None:
        """Add `sent_requests` to the current interval."""
        self._recorder.record_sent_requests(sent_requests)

    def sample_unknown_paths(self, routes: Iterable[Route]) -> None:
        """Record the responses to unknown paths, for each method in `routes` that has no samples yet."""
        if not self.trial.checks_replies:
            return
        samples = self._state.unknown_path_probes
        sampled_methods = {parse_request(sample.route.request)[0] for sample in samples}
        route_by_method = {parse_request(route.request)[0]: route for route in routes}
        for method, route in route_by_method.items():
            if method in sampled_methods:
                continue
            body = extract_credentials(route.json) if route.json else route.json
            for byte_count in _UNKNOWN_PATH_TOKEN_BYTES:
                request = f"{method} /no-such-route-{secrets.token_hex(byte_count)}"
                samples.append(self.send_request(Route(request, body, route.headers)))

    def probe_routes(self) -> None:
        """Request each of the contract's routes. A route with forget rules gets an interval of its own."""
        contract = self.soul_build.contract
        route_probes = self._state.route_probes
        self._state.has_probed_routes = True
        ready_route = route_probes[0].route
        self.sample_unknown_paths([ready_route, *contract.route])
        for route in contract.route:
            forget_rules = contract.get_request_forget_rules(route.request)
            if forget_rules:
                self.dump_store()
            route_probes.append(self.send_request(route))
            if forget_rules:
                self.dump_store(forget_rules)

    def begin_step(self, action: BeginStep) -> None:
        self._virtual_clock.wait_until_idle()
        self._fault_injector.arm_step_faults(action.step, action.step_number)
        self._virtual_clock.set_hang_outage(self._fault_injector.has_hang_outage)

    def inject_kill(self) -> None:
        if self.is_alive and not self._is_dump_current:
            self.dump_store()
        if self.is_alive:
            self._fault_injector.record_injected_fault("kill", None)
            self._monitor.kill_process()

    def advance_time(self, action: PassTime) -> None:
        """Run the virtual clock through `action.seconds`, which counts towards the boot's window."""
        tap = self._program.tap
        if not (tap and action.seconds):
            return
        clock = self._virtual_clock
        self._state.requested_window_seconds += action.seconds
        self._is_dump_current = False
        remaining_seconds = action.seconds
        step_seconds = action.wall_clock_step_seconds
        tries_steps = bool(step_seconds) and action.seconds > 2 * step_seconds
        if tries_steps:
            self._state.wall_clock_step_seconds = try_wall_clock_steps(clock, tap, step_seconds)
            remaining_seconds -= step_seconds
        clock.advance_time(
            remaining_seconds + _WINDOW_MARGIN_SECONDS, action.exact_wake_count, action.coalesced_wake_count
        )
        if tries_steps:
            clock.set_wall_clock_step(0)

    def skip_window(self, action: PassTime) -> None:
        """Record that `action` was not run."""
        self._state.is_window_skipped = bool(action.seconds)

    def step_wall_clock(self, seconds: float, setback_seconds: float) -> None:
        """Move the wall clock by `seconds`, which leaves it `setback_seconds` behind the latest time it has shown."""
        self._state.clock_setback_seconds = max(self._state.clock_setback_seconds, setback_seconds)
        self._virtual_clock.step_wall_clock(seconds)

    def dump_store(self, rules: tuple[ForgetRule, ...] = (), may_change: tuple[str, ...] = ()) -> Interval:
        """End the current interval with a memory dump. `rules` and `may_change` apply to that interval only."""
        self._virtual_clock.wait_until_idle()
        if not self._virtual_clock.is_idle:
            self.detect_hung_call()
        dump_path = f"{self._dump_path_prefix}-{len(self.intervals)}"
        self._virtual_clock.expire_peer_waits()
        with self._fault_injector.pause_injection():
            is_dumped = self._dump_memory(dump_path)
        interval = self._recorder.end_interval(dump_path if is_dumped else None, rules, may_change)
        self._is_dump_current = True
        return interval

    def merge_last_intervals(self) -> None:
        """Replace the last two intervals by one, so that a rule's bounds apply to both together."""
        self._recorder.merge_last_intervals()

    def finish_boot(self) -> Boot:
        """Stop the soul with SIGTERM, or with SIGKILL after the timeout, and return the boot's record."""
        if self.is_alive and not self._is_dump_current and not self.output.is_sanitizer_stuck:
            self.dump_store()
        if self.intervals and self.intervals[-1].memory_dump:  # after a failed dump, the probe may hold a mutex
            self._monitor.detect_deadlock()
        has_exited_early = not self.is_alive
        self.process.send_signal(signal.SIGKILL if self.output.is_sanitizer_stuck else signal.SIGTERM)
        has_stopped = self.wait_until(self._monitor.has_exited)
        self.detect_hung_call()
        self._monitor.kill_process()
        tap = self._program.tap
        self._recorder.end_interval(self._dump_path_prefix if tap and tap.has_exit_dump else None)
        exit_status = self.process.exit_status if has_stopped else None
        return self._recorder.build_boot_record(exit_status, has_exited_early, self.hung_call)

    def build_boot_record(self) -> Boot:
        """Return the record of the running boot up to its last dump, as if it had exited cleanly."""
        return self._recorder.build_boot_record(exit_status=0, has_exited_early=False, hung_call=self.hung_call)

    def _launch_program(self, resources: ExitStack) -> LaunchedProgram:
        config = self._config
        fault_injector = self._fault_injector
        for action in config.pending_steps:
            fault_injector.arm_step_faults(action.step, action.step_number)
        if config.is_second_instance:
            fault_injector.record_injected_fault("beside another", None)
        program_context = launch_program(
            config.soul_build,
            config.trial,
            config.start,
            config.home_directory,
            wall_clock_time=config.initial_wall_clock_time,
            mode="soul",
            path_argument=self._dump_path_prefix,
            connection_factory=fault_injector.create_connection_handler,
            on_file_call=fault_injector.handle_file_call if config.start.traces_file_calls else None,
        )
        return resources.enter_context(program_context)

    def _dump_memory(self, dump_path: str) -> bool:
        """Have the probe save the soul's memory to `dump_path`. Return whether it did."""
        tap = self._program.tap
        start_time = time.monotonic()
        may_deadlock = bool(self.injected_fault_names)
        if self._virtual_clock.send_probe_command(ProbeCommand.DUMP_MEMORY, dump_path, may_deadlock=may_deadlock):
            return True
        if self.injected_fault_names:
            self._monitor.kill_process()
        elif tap and self.is_alive:
            reason = f"{SAVE_BUILTIN} did not return when the probe called it to save the soul's memory"
            self._recorder.mark_memory_unknown(reason)
            if time.monotonic() - start_time >= self._monitor.call_timeout_seconds:
                self._monitor.detect_hung_dump(tap)
        return False


def _create_boot_state(config: BootConfig) -> BootState:
    engram = config.mock_services.engram
    return BootState(
        launch_time=time.monotonic(),
        first_unanswered_request_index=len(config.mock_services.router.unanswered_requests),
        first_created_node_index=len(engram.created_nodes) if engram else 0,
        clock_setback_seconds=config.clock_setback_seconds,
    )
