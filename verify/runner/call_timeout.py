"""Compute the timeout for one call of a builtin, and measure a call against it."""

import time

from verify.contract.model import Contract
from verify.runner.system_load import get_cpu_seconds, get_load_factor
from verify.sandbox.process import SandboxedProcess

POLL_SECONDS = 0.1
SECONDS_PER_EMBEDDING = 0.02  # the allowance for each request to the mock embedder
_MIN_TIMEOUT_SECONDS = 5
_IDLE_CHECK_SECONDS = 0.01
_BYTES_PER_TIMEOUT = 16 << 20  # each such part of the store adds one timeout
_MAX_INTERVAL_SECONDS = 2  # a longer gap between polls means that the gate itself was suspended


def compute_call_timeout(contract: Contract, byte_count: int, node_count: int) -> float:
    """Return the seconds for one call on an idle machine, with a store of `byte_count` bytes and `node_count` nodes."""
    timeout_seconds = max(contract.boot.timeout, _MIN_TIMEOUT_SECONDS) * (1 + byte_count / _BYTES_PER_TIMEOUT)
    if contract.services.embedder:
        timeout_seconds += SECONDS_PER_EMBEDDING * node_count
    return timeout_seconds


class CallTimer:
    """Measures a call in `process`, without the time that it loses to other load on the machine."""

    def __init__(self, process: SandboxedProcess, elapsed_seconds: float = 0) -> None:
        self._process = process
        self._elapsed_seconds = elapsed_seconds / get_load_factor()
        self._last_poll_time = time.monotonic()
        self._last_cpu_seconds = get_cpu_seconds(process.pid)

    def poll_elapsed_seconds(self) -> float:
        """Add the interval since the last poll, and return the total.

        An idle interval counts in full, since load does not slow a blocked process. Any other counts as its CPU time
        or as its real time divided by the load factor, whichever is greater.
        """
        poll_time = time.monotonic()
        cpu_seconds = get_cpu_seconds(self._process.pid)
        interval_seconds = min(poll_time - self._last_poll_time, _MAX_INTERVAL_SECONDS)
        used_cpu_seconds = cpu_seconds - self._last_cpu_seconds
        self._last_poll_time = poll_time
        self._last_cpu_seconds = cpu_seconds
        if not used_cpu_seconds and self._process.wait_until_idle(_IDLE_CHECK_SECONDS):
            self._elapsed_seconds += interval_seconds
        else:
            self._elapsed_seconds += max(min(used_cpu_seconds, interval_seconds), interval_seconds / get_load_factor())
        return self._elapsed_seconds
