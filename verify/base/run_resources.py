"""A run's temporary directory and its child processes.

Invariant: neither outlives the gate, even after SIGKILL. A cleanup process leads the children's process group. When
its standard input closes, it terminates that group and removes the directory.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from verify.base.errors import InputError, require_linux
from verify.base.host_resources import HostResourceMonitor, classify_resource_error, normalize_process_limits

_POLL_INTERVAL_SECONDS = 0.25
# A boot uses about 40 of the usual 1,024 file descriptors, and one interpreter serves all boots.
_MAX_CONCURRENT_BOOT_COUNT = 12
# `read` returns when the gate exits, for any reason. The sleep lets a terminated child finish its last writes.
_CLEANUP_SCRIPT = """trap "" HUP INT TERM; read -r _; kill -TERM 0
if [ -e "$0" ]; then sleep 1; chmod -R u+rwx "$0"; rm -rf "$0"; fi; kill -KILL 0"""


class RunCancelledError(Exception):
    """Raised in a worker when the run that it belongs to has been cancelled."""


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def get_boot_concurrency(extra_count: int = 0) -> int:
    """Return how many boots may run at once: the CPU count plus `extra_count`, up to a fixed limit."""
    return min(get_cpu_count() + extra_count, _MAX_CONCURRENT_BOOT_COUNT)


def wait_for_result[T](future: Future[T]) -> T:
    """Return the result of `future`, by polling. A Ctrl-C just before an untimed wait is delayed until it ends."""
    while not wait([future], _POLL_INTERVAL_SECONDS).done:
        pass
    return future.result()


def _use_batch_scheduling() -> None:
    """Keep this thread from preempting the soul, which costs two context switches per event. Its CPU share stays."""
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _start_cleanup_process(directory: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        cwd="/",
        process_group=0,
    )


class RunResources:
    """A context manager. An exception that a resource shortage caused leaves it as a HostResourceError."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            require_linux()
        normalize_process_limits()
        try:
            self._create_run_directory()
        except OSError as error:
            shortage = classify_resource_error(error) or HostResourceMonitor(Path("/")).find_shortage()
            if shortage:
                raise shortage from error
            raise InputError(f"{os.environ.get('TMPDIR', '/tmp')}: cannot write in it: {error.strerror}") from error
        self.process_group_id = self._cleanup_process.pid
        self.host_monitor = HostResourceMonitor(self.directory.parent)
        self._lock = threading.Lock()
        self._cancel_callbacks: set[Callable[[], None]] = set()
        self._is_cancelled = False
        self._close_callbacks: list[Callable[[], None]] = []

    def _create_run_directory(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="verify-soul-")).resolve()
        try:
            self._cleanup_process = _start_cleanup_process(self.directory)
        except OSError:
            self.directory.rmdir()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        shortage = self.host_monitor.diagnose_failure(error) if isinstance(error, Exception) else None
        self.close()
        if shortage:
            raise shortage

    def close(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self.cancel_run()
        for callback in self._close_callbacks:
            callback()
        self._cleanup_process.wait()

    def add_close_callback(self, callback: Callable[[], None]) -> None:
        self._close_callbacks.append(callback)

    def create_directory(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.directory))

    @contextmanager
    def register_cancel_callback(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call `callback` if the run is cancelled while the context is active."""
        with self._lock:
            if self._is_cancelled:
                raise RunCancelledError
            self._cancel_callbacks.add(callback)
        try:
            yield
        finally:
            with self._lock:
                self._cancel_callbacks.discard(callback)

    def cancel_run(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for callback in self._cancel_callbacks:
                callback()
        assert self._cleanup_process.stdin
        self._cleanup_process.stdin.close()

    @contextmanager
    def open_thread_pool(self, worker_count: int | None = None) -> Iterator[ThreadPoolExecutor]:
        """Yield a pool for threads that run child processes. Ctrl-C terminates those instead of waiting for them."""
        pool = ThreadPoolExecutor(worker_count or get_cpu_count(), initializer=_use_batch_scheduling)
        try:
            yield pool
        except KeyboardInterrupt:
            self.cancel_run()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
