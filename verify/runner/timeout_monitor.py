"""Apply one boot's timeouts, and kill the soul if it hangs.

Invariants:
- Until a fault is injected, every wait is in real time. After that, waits run on the virtual clock, and a soul that
  makes no progress is killed, as its service manager would kill it.
- `hung_call` is set only in a boot with no injected fault, since a soul may correctly wait for a fault to end.
"""

import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from verify.datamodel.hangs import HungCall
from verify.runner.boot_state import BootConfig
from verify.runner.call_timeout import POLL_SECONDS, SECONDS_PER_EMBEDDING, CallTimer, compute_call_timeout
from verify.runner.fault_injector import FaultInjector
from verify.runner.launch import LaunchedProgram
from verify.runner.system_load import get_load_factor
from verify.runner.tap import ActiveCall, ProbeCommand, TapChannel
from verify.runner.virtual_clock import EventWaiter, VirtualClock
from verify.runtime.builtins import SAVE_BUILTIN
from verify.sandbox.deadlocks import has_mutex_deadlock

_FAULT_POLL_SECONDS = 0.005  # how often a wait checks whether an armed fault has been injected


def compute_base_timeout(config: BootConfig) -> float:
    """Return the boot's timeout on an idle machine. Time spent in the mock embedder is added to the contract's."""
    contract = config.soul_build.contract
    timeout_seconds = contract.boot.timeout * config.trial.slowdown_factor
    if contract.services.embedder or config.trial.answers_offline:
        timeout_seconds += SECONDS_PER_EMBEDDING * len(config.trial.initial_state.store.nodes)
    return timeout_seconds


class TimeoutMonitor:
    def __init__(
        self, config: BootConfig, program: LaunchedProgram, virtual_clock: VirtualClock, fault_injector: FaultInjector
    ) -> None:
        self._config = config
        self._process = program.process
        self._tap = program.tap
        self._virtual_clock = virtual_clock
        self._fault_injector = fault_injector
        self.base_timeout_seconds = compute_base_timeout(config)
        self.hung_call: HungCall | None = None

    @property
    def call_timeout_seconds(self) -> float:
        """The timeout for one call of a store builtin."""
        trial = self._config.trial
        byte_count = len(trial.initial_state.data or b"")
        node_count = len(trial.initial_state.store.nodes)
        timeout_seconds = compute_call_timeout(self._config.soul_build.contract, byte_count, node_count)
        return max(self.base_timeout_seconds, timeout_seconds * trial.slowdown_factor)

    def get_timeout_seconds(self) -> float:
        return self.base_timeout_seconds * get_load_factor()

    def has_exited(self) -> bool:
        return self._process.exit_status is not None

    def wait_until(self, condition: Callable[[], object]) -> bool:
        """Wait until `condition` is true, the process exits or the timeout expires. Return the final `condition`."""
        start_time = time.monotonic()
        remaining_seconds = self.base_timeout_seconds
        if self._fault_injector.has_faults:
            self._wait_with_armed_faults(lambda timeout: self._process.wait_until(condition, timeout))
            if self._fault_injector.injected_faults:
                return bool(condition())
        while remaining_seconds > 0:
            if self._process.wait_until(lambda: condition() or self.has_exited(), remaining_seconds):
                break
            remaining_seconds = start_time + self.get_timeout_seconds() - time.monotonic()
        return bool(condition())

    def open_connection(self, host_port: int) -> socket.socket:
        """Connect to the soul. If a fault is armed, reads from the socket wait on the virtual clock once it fires."""
        connection = self._process.open_connection(host_port, self.get_timeout_seconds())
        if not self._fault_injector.has_faults:
            return connection
        wait_with_armed_faults = self._wait_with_armed_faults

        class FaultAwareSocket(socket.socket):
            def recv_into(self, *arguments: Any, **options: Any) -> int:
                poller = select.poll()
                poller.register(self, select.POLLIN)
                wait_with_armed_faults(lambda timeout: poller.poll(timeout * 1000))
                return super().recv_into(*arguments, **options)

        fault_aware_connection = FaultAwareSocket(fileno=connection.detach())
        fault_aware_connection.settimeout(self.get_timeout_seconds())
        return fault_aware_connection

    def kill_process(self) -> None:
        self._process.send_signal(signal.SIGKILL)
        self._process.wait_until(self.has_exited, self._virtual_clock.probe_timeout_seconds)

    def detect_hung_call(self) -> None:
        """After a timeout, wait for the oldest active builtin, and kill the soul if that call times out too."""
        if self._fault_injector.injected_faults or self.has_exited():
            return
        call = self._query_active_call()
        if not call:
            return
        timer = CallTimer(self._process, (time.monotonic_ns() - call.started_ns) / 1e9)
        while timer.poll_elapsed_seconds() < self.call_timeout_seconds:
            if self._process.wait_until(self.has_exited, POLL_SECONDS) or self._query_active_call() != call:
                return
        self._kill_for_hang(call.name)

    def detect_hung_dump(self, tap: TapChannel) -> None:
        """After a memory dump timed out, kill the soul if a builtin is the cause.

        An idle soul may hold the store's lock between calls. That blocks the dump, and is not a hang.
        """
        if tap.active_call:
            self._kill_for_hang(tap.active_call.name)
        elif self._virtual_clock.is_idle and not self._process.wait_until_idle(self.base_timeout_seconds):
            self._kill_for_hang(SAVE_BUILTIN)

    def detect_deadlock(self) -> None:
        """Kill an idle soul if some of its threads wait for each other's mutexes."""
        if self._fault_injector.injected_faults or self.has_exited() or not self._virtual_clock.is_idle:
            return
        if has_mutex_deadlock(directory for _, directory, _ in self._process.list_threads()):
            self.hung_call = HungCall("pthread_mutex_lock", self.call_timeout_seconds, is_deadlock=True)
            self.kill_process()

    def _wait_with_armed_faults(self, wait_for_event: EventWaiter) -> None:
        """Wait in real time until a fault is injected, then on the virtual clock. Kill a soul that stays blocked."""
        start_time = time.monotonic()
        while not self._fault_injector.injected_faults:
            if wait_for_event(_FAULT_POLL_SECONDS) or self.has_exited():
                return
            if time.monotonic() - start_time > self.get_timeout_seconds():
                return
        if not self._virtual_clock.advance_until(wait_for_event):
            self.kill_process()

    def _query_active_call(self) -> ActiveCall | None:
        tap = self._tap
        if tap and tap.reply_count and self._virtual_clock.send_probe_command(ProbeCommand.REPORT_ACTIVE_CALL):
            return tap.active_call
        return None

    def _kill_for_hang(self, builtin_name: str) -> None:
        self.hung_call = HungCall(builtin_name, self.call_timeout_seconds)
        self.kill_process()
