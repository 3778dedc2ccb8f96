"""Cancel a run once a call of the soul's or the runtime's code has hung."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from verify.base.errors import RefusedError
from verify.datamodel.result import Finding
lazy from verify.sandbox.process import SandboxedProcess


class HangError(RefusedError):
    """A call of the soul's or the runtime's code did not return."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.message} {finding.remedy}")
        self.finding = finding


class Cancellation:
    """Stops every process of a build after its first hang, so that the timeout is paid once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processes: set[SandboxedProcess] = set()
        self.finding: Finding | None = None

    def cancel(self, finding: Finding) -> HangError:
        """Kill the registered processes, and return the error to raise. The first `finding` is kept."""
        with self._lock:
            if self.finding is None:
                self.finding = finding
            for process in self._processes:
                process.send_signal(signal.SIGKILL)
            return HangError(self.finding)

    def raise_if_cancelled(self) -> None:
        if self.finding:
            raise HangError(self.finding)

    @contextmanager
    def register_process(self, process: SandboxedProcess) -> Iterator[None]:
        """Register `process` for the block. Raise HangError after a cancellation, as its results are not evidence."""
        with self._lock:
            self.raise_if_cancelled()
            self._processes.add(process)
        try:
            yield
        finally:
            with self._lock:
                self._processes.discard(process)
            self.raise_if_cancelled()
