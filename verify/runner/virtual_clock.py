"""Control a running soul's clock: wait until it is idle, skip time, and send commands to its probe.

Invariants:
- Time is skipped only while the soul is idle, so the work of each tick ends before the next tick is due.
- The soul's monotonic time is the real monotonic time plus `_skipped_seconds`.
- The probe runs one command at a time. After a command times out, none is sent until its reply arrives.
- A wait that follows real time is not shortened by a skip. If it is still pending when it is due on the virtual clock,
  it is recorded in `blocking_wait`, because the work that follows it has not run.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from verify.runner.launch import LaunchedProgram
from verify.runner.real_time_waits import RealTimeWait, RealTimeWaitDetector, WaitIdentity
from verify.runner.system_load import get_cpu_seconds
from verify.runner.tap import ProbeCommand, TapChannel

# Takes a timeout in seconds, and returns a true value if the awaited event occurs within it.
type EventWaiter = Callable[[float], object]

SHORT_IDLE_TIMEOUT_SECONDS = 0.25
# The timeout for probe commands is at least this long, because the contract's timeout is not about the gate's own work.
_MIN_PROBE_TIMEOUT_SECONDS = 120
_PROBE_TIMEOUT_FACTOR = 4  # times the contract's timeout, where that gives more
_EXIT_TIMEOUT_SECONDS = 5  # from the closing of the probe's channel until the process is seen to exit
_END_MARGIN_SECONDS = 0.001  # so that rounding cannot leave the clock just before its target

# A soul may use this fraction of its CPU budget at once, and then this multiple of the fraction of time covered.
# One that needs more would exceed the budget anyway, so it is stopped early.
_INITIAL_BUDGET_FRACTION = 0.25
_MAX_BUDGET_RATE = 2
_ROUND_TRIP_CPU_SECONDS = 0.001  # the cost charged for each round trip to the probe, at any load

# A real-time wait this short is left to expire. The polls together last twice as long.
_SHORT_WAIT_SECONDS = 1.0
_MAX_POLL_COUNT = 80
_POLL_SECONDS = 0.025

# `advance_until` doubles each span of virtual time, from the first length up to the maximum.
_FIRST_SPAN_SECONDS = 1.0
_MAX_SPAN_SECONDS = 3600
_WAKES_PER_SPAN = 8  # this many exact wakes, then as many coalesced ones
_EVENT_POLL_SECONDS = 0.003

_WATCHDOG_WAKE_COUNT = 12  # a soul that survives this many delayed ticks has no watchdog that they trigger

_DETACH_REASONS = {
    "daemon": "it runs on as a daemon, in a process that it forked",
    "supervisor": "a process that it forked serves its requests",
    "exec": "it executes its own program again",
}


class _CpuBudget:
    """The CPU time for one call of `advance_time`. Most calls end before it is worth measuring."""

    def __init__(self, pid: int, budget_seconds: float) -> None:
        self._pid = pid
        self._budget_seconds = budget_seconds
        self._round_count = 0
        self._measurement_start_time = time.monotonic() + SHORT_IDLE_TIMEOUT_SECONDS
        self._initial_cpu_seconds: float | None = None

    def charge_round(self, covered_fraction: float) -> bool:
        """Return whether the budget allows another round, with `covered_fraction` of the virtual time covered."""
        if time.monotonic() < self._measurement_start_time:
            return True
        cpu_seconds = get_cpu_seconds(self._pid)
        self._round_count += 1
        if self._initial_cpu_seconds is None:
            self._initial_cpu_seconds = cpu_seconds
        used_seconds = cpu_seconds - self._initial_cpu_seconds + self._round_count * _ROUND_TRIP_CPU_SECONDS
        allowed_fraction = min(1, _INITIAL_BUDGET_FRACTION + _MAX_BUDGET_RATE * covered_fraction)
        return used_seconds / self._budget_seconds < allowed_fraction


class _TickSchedule:
    """When one call of `advance_time` starts to coalesce ticks, and how many skips each round may make."""

    def __init__(self, contract_tick_seconds: float, exact_wake_count: int | None, coalesced_wake_count: int) -> None:
        self.min_skip_seconds = contract_tick_seconds
        self._exact_wakes_left = None if contract_tick_seconds and exact_wake_count else exact_wake_count
        self._coalesced_wake_count = max(coalesced_wake_count, 1)
        self._watchdog_wakes_left = _WATCHDOG_WAKE_COUNT

    @property
    def tick_delay_seconds(self) -> float:
        """The length of a delayed tick while a watchdog could still react to it, and 0 afterwards."""
        return self.min_skip_seconds if self._watchdog_wakes_left > 0 else 0

    @property
    def max_skip_count(self) -> int:
        """The limit for the next round, or 0 for none."""
        if self._exact_wakes_left:
            return self._exact_wakes_left
        return self._watchdog_wakes_left if self.tick_delay_seconds else 0

    def start_round(self, remaining_seconds: float) -> None:
        if self._exact_wakes_left is not None and self._exact_wakes_left <= 0:
            self.min_skip_seconds = max(self.min_skip_seconds, remaining_seconds / self._coalesced_wake_count)
            self._exact_wakes_left = None

    def end_round(self, skip_count: int) -> None:
        if self._exact_wakes_left:
            self._exact_wakes_left -= skip_count
        if self.tick_delay_seconds:
            self._watchdog_wakes_left -= skip_count


class VirtualClock:
    def __init__(
        self, program: LaunchedProgram, cpu_timeout_seconds: float, tick_seconds: float, load_factor: float = 1
    ) -> None:
        """`tick_seconds` is `[boot] tick`. `load_factor` scales the limits on real time."""
        self._process = program.process
        self._tap = program.tap
        self._cpu_timeout_seconds = cpu_timeout_seconds
        self._tick_seconds = tick_seconds
        self.probe_timeout_seconds = max(
            _MIN_PROBE_TIMEOUT_SECONDS, _PROBE_TIMEOUT_FACTOR * cpu_timeout_seconds * load_factor
        )
        self.is_idle = True
        self.elapsed_seconds = 0.0  # the virtual time that `advance_time` has covered
        self.wake_count = 0  # the number of skips in that time
        self.coalesced_tick_seconds = 0.0  # the greatest length to which a shorter wait was extended
        self.tick_delay_seconds = 0.0  # the same, but only during the first extended waits or if the soul exited then
        self.blocking_wait: str | None = None  # a real-time wait that was due within the covered time
        self.unrecognized_wait: str | None = None  # the system call that keeps `is_idle` false
        self._wait_detector = RealTimeWaitDetector(program.process, self._query_socket_timeout)
        self._wait_deadlines: dict[WaitIdentity, float] = {}  # of real-time waits, on the soul's monotonic clock
        self._skipped_seconds = 0.0
        self._unobserved_skip_seconds = 0.0  # skipped since a newly found wait may have begun
        self._idle_at_ns = 0
        self._expected_reply_count = 0
        self._probe_start_deadline = time.monotonic() + self.probe_timeout_seconds
        self._probe_lock = threading.RLock()
        self._has_hang_outage = False

    @property
    def probe_detach_reason(self) -> str | None:
        """Why the store is not in the probed process, or None if it is."""
        return _DETACH_REASONS.get(self._tap.detach_kind) if self._tap else None

    def set_hang_outage(self, has_hang_outage: bool) -> None:
        """Set whether a mock service hangs. If so, connections are closed to end waits that no skip can end."""
        self._has_hang_outage = has_hang_outage

    def wait_until_idle(self) -> None:
        """Wait for the soul to finish its work. After one full timeout, later calls wait briefly until it is idle."""
        was_idle = self.is_idle
        self.is_idle = self._poll_idle(SHORT_IDLE_TIMEOUT_SECONDS)
        if was_idle and not self.is_idle:
            # The limit is on CPU time, because time spent waiting for a processor is not the soul's.
            cpu_limit = self._get_cpu_seconds() + self._cpu_timeout_seconds
            deadline = time.monotonic() + self.probe_timeout_seconds
            while not self.is_idle and self._get_cpu_seconds() < cpu_limit and time.monotonic() < deadline:
                self.is_idle = self._poll_idle(SHORT_IDLE_TIMEOUT_SECONDS)
        self.unrecognized_wait = None if self.is_idle else self._process.unrecognized_wait

    def advance_time(self, seconds: float, exact_wake_count: int | None = None, coalesced_wake_count: int = 0) -> None:
        """Run the clock forward by `seconds`, as fast as the soul can do the work that becomes due.

        After `exact_wake_count` skips, ticks are coalesced so that the rest takes about `coalesced_wake_count` skips.
        `[boot] tick` overrides that, unless `exact_wake_count` is 0.
        """
        if not (seconds and self._wait_for_probe_start()):
            return
        with self._probe_lock:
            start_time = self._get_monotonic_time()
            schedule = _TickSchedule(self._tick_seconds, exact_wake_count, coalesced_wake_count)
            self._run_skip_rounds(start_time, seconds, schedule)
            if not self._has_exited():
                self.tick_delay_seconds = 0
            self.elapsed_seconds += self._get_monotonic_time() - start_time

    def step_wall_clock(self, seconds: float) -> None:
        """Move the wall clock by `seconds`, in either direction. The monotonic clock and relative waits stay."""
        self.wait_until_idle()
        self.send_probe_command(ProbeCommand.MOVE_WALL_CLOCK, int(seconds * 1e9))
        self.wait_until_idle()

    def set_wall_clock_step(self, step_seconds: float) -> bool:
        """Make the wall clock advance in steps of `step_seconds`, or continuously for 0. Return whether it was set."""
        return self.send_probe_command(ProbeCommand.SET_WALL_CLOCK_STEP, int(step_seconds * 1e9))

    def advance_until(self, wait_for_event: EventWaiter) -> bool:
        """Skip time until the event occurs or the soul exits. Return False if it stays blocked or busy instead.

        The skipped time does not count towards `elapsed_seconds` or `coalesced_tick_seconds`.
        """
        span_seconds = _FIRST_SPAN_SECONDS
        elapsed_seconds = self.elapsed_seconds
        coalesced_tick_seconds = self.coalesced_tick_seconds
        cpu_limit = self._get_cpu_seconds() + self._cpu_timeout_seconds
        while not (wait_for_event(_EVENT_POLL_SECONDS) or self._has_exited()):
            if self._get_cpu_seconds() > cpu_limit or span_seconds > _MAX_SPAN_SECONDS:
                return False
            if self._poll_idle(_POLL_SECONDS) and not wait_for_event(0):
                self.advance_time(span_seconds, _WAKES_PER_SPAN, _WAKES_PER_SPAN)
                span_seconds *= 2
                self.elapsed_seconds = elapsed_seconds
                self.coalesced_tick_seconds = coalesced_tick_seconds
        return True

    def expire_peer_waits(self) -> None:
        """Expire the waits for a hanging service, since a waiting thread may hold the store's lock."""
        if not self._has_hang_outage:
            return
        for _ in range(_MAX_POLL_COUNT):
            self.wait_until_idle()
            previously_skipped_seconds = self._skipped_seconds
            if self._skip_time(target_time=0, min_skip_seconds=0, max_skip_count=0) is None:
                return
            if self._skipped_seconds == previously_skipped_seconds and not self._close_hanging_connections():
                return

    def send_probe_command(self, command: ProbeCommand, *arguments: int | str, may_deadlock: bool = False) -> bool:
        """Return whether the probe completed `command`. With `may_deadlock`, stop waiting once the soul is idle."""
        tap = self._tap
        if not tap or not self._wait_for_probe_start():
            return False
        with self._probe_lock:
            reply_count = tap.reply_count
            if reply_count < self._expected_reply_count:  # an earlier command timed out, and is still running
                return False
            self._expected_reply_count = reply_count + 1
            with suppress(OSError):
                tap.send_command(command, *arguments)
                self._wait_for_reply(tap, reply_count, may_deadlock)
            if not (tap.is_open or tap.is_broken):  # the channel also closes just before a normal exit is observed
                tap.is_broken = not self._process.wait_until(self._has_exited, _EXIT_TIMEOUT_SECONDS)
            return tap.reply_count > reply_count

    def _wait_for_reply(self, tap: TapChannel, previous_reply_count: int, may_deadlock: bool) -> None:
        def is_command_finished() -> bool:
            return tap.reply_count > previous_reply_count or not tap.is_open or self._has_exited()

        deadline = time.monotonic() + self.probe_timeout_seconds
        timeout_seconds = SHORT_IDLE_TIMEOUT_SECONDS if may_deadlock else self.probe_timeout_seconds
        while time.monotonic() < deadline:
            if self._process.wait_until(is_command_finished, timeout_seconds):
                return
            if may_deadlock and self._process.wait_until_idle(_POLL_SECONDS):
                return

    def _wait_for_probe_start(self) -> bool:
        """Return False if there is no probe, or if it neither starts nor fails before its deadline."""
        tap = self._tap
        if not tap:
            return False
        timeout_seconds = max(0, self._probe_start_deadline - time.monotonic())
        return self._process.wait_until(
            lambda: tap.reply_count or not tap.is_open or self._has_exited(), timeout_seconds
        )

    def _query_probe(self, command: ProbeCommand, *arguments: int) -> list[int] | None:
        with self._probe_lock:
            if self._tap and self.send_probe_command(command, *arguments):
                return self._tap.last_reply
            return None

    def _query_socket_timeout(self, descriptor: int, is_sending: bool) -> float:
        reply = self._query_probe(ProbeCommand.GET_SOCKET_TIMEOUT, descriptor, int(is_sending))
        return reply[0] / 1e9 if reply else 0.0

    def _get_monotonic_time(self) -> float:
        """Return the time on the soul's monotonic clock."""
        return time.monotonic() + self._skipped_seconds

    def _get_cpu_seconds(self) -> float:
        return get_cpu_seconds(self._process.pid)

    def _has_exited(self) -> bool:
        return self._process.exit_status is not None

    def _poll_idle(self, timeout_seconds: float) -> bool:
        start_ns = time.monotonic_ns()
        is_idle = self._process.wait_until_idle(timeout_seconds)
        if is_idle:
            self._idle_at_ns = start_ns
        return is_idle

    def _run_skip_rounds(self, start_time: float, seconds: float, schedule: _TickSchedule) -> None:
        """Skip until `seconds` after `start_time`, or until the soul exits, stays busy or exceeds its CPU budget."""
        end_time = start_time + seconds
        budget = _CpuBudget(self._process.pid, self.probe_timeout_seconds)
        self.wait_until_idle()
        while self.is_idle and not self._has_exited():
            target_time = min(end_time + _END_MARGIN_SECONDS, self._find_next_wait_deadline(end_time))
            covered_fraction = (self._get_monotonic_time() - start_time) / seconds
            if covered_fraction >= 1 or not budget.charge_round(covered_fraction):
                return
            schedule.start_round(end_time - self._get_monotonic_time())
            self.tick_delay_seconds = schedule.tick_delay_seconds
            skip_count = self._skip_time(target_time, schedule.min_skip_seconds, schedule.max_skip_count)
            if skip_count is None:
                return
            schedule.end_round(skip_count)
            self.wait_until_idle()

    def _skip_time(self, target_time: float, min_skip_seconds: float, max_skip_count: int) -> int | None:
        """Run one round of skips in the probe. Return the number of skips, or None if the probe did not reply."""
        reply = self._query_probe(
            ProbeCommand.SKIP_TIME,
            int(target_time * 1e9),
            int(min_skip_seconds * 1e9),
            max_skip_count,
            self._idle_at_ns,
        )
        if not reply:
            return None
        total_skipped_ns, skip_count, has_coalesced, has_ended_at_wait = reply
        total_skipped_seconds = total_skipped_ns / 1e9
        self._unobserved_skip_seconds = 0 if has_ended_at_wait else total_skipped_seconds - self._skipped_seconds
        self._skipped_seconds = total_skipped_seconds
        self.wake_count += skip_count
        if has_coalesced:
            self.coalesced_tick_seconds = max(self.coalesced_tick_seconds, min_skip_seconds)
        return skip_count

    def _find_next_wait_deadline(self, end_time: float) -> float:
        """Return when skipping must pause to check whether a real-time wait is still pending at its deadline.

        Waits that are already due, or short, get time to expire. One that remains becomes `blocking_wait`.
        """
        if self.blocking_wait:
            return math.inf
        for _ in range(_MAX_POLL_COUNT):
            deadlines = self._update_wait_deadlines(end_time)
            urgent_waits = [wait for wait, deadline in deadlines.items() if self._is_wait_urgent(wait, deadline)]
            if urgent_waits and self._close_hanging_connections():  # no skip can end such a wait, but it is due
                self.wait_until_idle()
                return self._get_monotonic_time() + _SHORT_WAIT_SECONDS
            if not urgent_waits or self._process.wait_until(self._has_exited, _POLL_SECONDS):
                return min(deadlines.values(), default=math.inf)
            self.wait_until_idle()
        self.blocking_wait = urgent_waits[0].description
        return math.inf

    def _is_wait_urgent(self, wait: RealTimeWait, deadline: float) -> bool:
        return deadline <= self._get_monotonic_time() or wait.timeout_seconds <= _SHORT_WAIT_SECONDS

    def _update_wait_deadlines(self, end_time: float) -> dict[RealTimeWait, float]:
        """Record the deadline of each pending real-time wait, and return those that are due by `end_time`."""
        deadlines = {wait: self._compute_wait_deadline(wait) for wait in self._wait_detector.find_waits()}
        self._wait_deadlines = {wait.identity: deadline for wait, deadline in deadlines.items()}
        self._unobserved_skip_seconds = 0
        return {wait: deadline for wait, deadline in deadlines.items() if deadline <= end_time}

    def _compute_wait_deadline(self, wait: RealTimeWait) -> float:
        """Return when `wait` is due on the soul's monotonic clock."""
        deadline = wait.absolute_deadline
        if deadline and self._tap and self.send_probe_command(ProbeCommand.READ_WALL_CLOCK):
            if deadline.is_wall_clock:
                return deadline.seconds + (self._get_monotonic_time() - self._tap.wall_clock_time)
            return deadline.seconds
        earliest_start_time = self._get_monotonic_time() - self._unobserved_skip_seconds
        return self._wait_deadlines.get(wait.identity, earliest_start_time + wait.timeout_seconds)

    def _close_hanging_connections(self) -> bool:
        """During a hang outage, shut down every connection to a mock service. Return whether any was open."""
        with self._process.state_changed:
            if not self._has_hang_outage:
                return False
            results = [connection.shutdown_socket() for connection in self._process.network.mock_connections]
            return any(results)
