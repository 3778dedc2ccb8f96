"""Detect whether every thread in a sandbox is idle.

Invariants:
- A sample lists every thread of the process tree with its context switch counts, and exists only if none is running.
- Two equal samples mean that no thread ran between them.
- A process whose threads have not run has created no child, so its `children` files need not be read again.

Every wait polls this module, so it keeps the /proc files that it reads open.
"""

import os
import re

from verify.sandbox.blocking_calls import parse_blocked_call
from verify.sandbox.procfs import PROC_READ_BYTES, list_proc_directory, read_proc_file

_THREAD_STATUS = re.compile(
    rb"State:\t(?P<state>\w).*Threads:\t(?P<thread_count>\d+)"
    rb".*\nvoluntary_ctxt_switches:\t(?P<switch_counts>\d+\n.*?\t\d+)",
    re.DOTALL,
)
_STOPPED_STATES = b"TtZX"  # stopped, traced, zombie and dead
_INACTIVE_STATES = b"S" + _STOPPED_STATES  # a thread that waits for the disk shows D, or I inside syncfs
_MAX_OPEN_FILE_COUNT = 20  # per detector, since concurrent sandboxes share the gate's descriptor limit

IdleThread = tuple[int, str, bytes]  # a process id, a thread's /proc directory, and its context switch counts


class IdleDetector:
    """Samples the process tree under `root_pid`. It is not thread-safe."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._thread_directories: dict[int, list[str]] = {}  # by process id, as last listed
        self._descriptors_by_path: dict[str, int] = {}
        self._childless_threads: list[IdleThread] = []  # of the last process that had no children
        self._last_active_directory = ""  # this thread is the most likely to be active, so it is checked first
        self._recognized_threads: set[IdleThread] = set()  # still in a wait that was recognized earlier
        self.unrecognized_wait: str | None = None

    def sample_idle_threads(self) -> list[IdleThread] | None:
        """Return every thread of the process tree, or None if one is active."""
        self.unrecognized_wait = None
        if self._last_active_directory and self._is_thread_active(self._last_active_directory):
            return None
        self._last_active_directory = ""
        sample: list[IdleThread] = []
        pending_pids = [self._root_pid]
        while pending_pids:
            threads = self._sample_process(pending_pids.pop())
            if threads is None:
                return None
            sample += threads
            pending_pids += self._list_children(threads)
        return sample

    def is_waiting_for_events(self, threads: list[IdleThread], suspended_thread_id: int | None) -> bool:
        """Return whether each of `threads` is in a wait that only a timer, a peer or another thread can end.

        The gate itself has suspended the thread `suspended_thread_id` in a system call.
        """
        self._recognized_threads.intersection_update(threads)
        for thread in threads:
            pid, directory, _ = thread
            is_suspended = directory.endswith(f"/{suspended_thread_id}")
            if pid != self._root_pid and thread not in self._recognized_threads and not is_suspended:
                if not self._is_waiting_for_event(directory):
                    return False
                self._recognized_threads.add(thread)
        return True

    def close(self) -> None:
        while self._descriptors_by_path:
            _, descriptor = self._descriptors_by_path.popitem()
            os.close(descriptor)

    def _is_waiting_for_event(self, thread_directory: str) -> bool:
        syscall_text = self._read_file(f"{thread_directory}/syscall")
        if not syscall_text:  # the thread has exited, or /proc hides its call, which runner/real_time_waits.py reports
            return True
        call = parse_blocked_call(syscall_text.decode())
        if call is None:
            return False
        if call.is_event_wait(thread_directory):
            return True
        status = self._read_thread_status(thread_directory)
        if status is None or status["state"] in _STOPPED_STATES:
            return True
        self.unrecognized_wait = f"system call {call.name or call.number}"
        return False

    def _is_thread_active(self, thread_directory: str) -> bool:
        status = self._read_thread_status(thread_directory)
        return status is not None and status["state"] not in _INACTIVE_STATES

    def _list_children(self, threads: list[IdleThread]) -> list[int]:
        if threads == self._childless_threads:
            return []
        child_pids: list[int] = []
        for _, directory, _ in threads:
            child_pids += map(int, self._read_file(f"{directory}/children").split())
        if not child_pids:
            self._childless_threads = threads
        return child_pids

    def _sample_process(self, pid: int, *, is_listing_current: bool = False) -> list[IdleThread] | None:
        """Return the threads of `pid`, or None if one is active. List them again only if their count has changed."""
        threads = []
        reported_thread_count = 0
        for directory in self._thread_directories.get(pid, ()):
            if status := self._read_thread_status(directory):
                if status["state"] not in _INACTIVE_STATES:
                    self._last_active_directory = directory
                    return None
                threads.append((pid, directory, status["switch_counts"]))
                reported_thread_count = int(status["thread_count"])
        if is_listing_current or 0 < len(threads) == reported_thread_count == len(self._thread_directories[pid]):
            return threads
        task_directory = f"/proc/{pid}/task"
        self._thread_directories[pid] = [f"{task_directory}/{name}" for name in list_proc_directory(task_directory)]
        self._close_files_of_exited_threads()
        return self._sample_process(pid, is_listing_current=True)

    def _read_thread_status(self, thread_directory: str) -> re.Match[bytes] | None:
        return _THREAD_STATUS.search(self._read_file(f"{thread_directory}/status"))

    def _close_files_of_exited_threads(self) -> None:
        listed_directories = set().union(*self._thread_directories.values())
        for path in list(self._descriptors_by_path):
            if path.rpartition("/")[0] not in listed_directories:
                os.close(self._descriptors_by_path.pop(path))

    def _read_file(self, path: str) -> bytes:
        """Return the contents of the /proc file `path`, through a cached descriptor if one read returns them all."""
        descriptors = self._descriptors_by_path
        try:
            if path not in descriptors and len(descriptors) < _MAX_OPEN_FILE_COUNT:
                descriptors[path] = os.open(path, os.O_RDONLY)
            if path in descriptors:
                data = os.pread(descriptors[path], PROC_READ_BYTES, 0)
                if len(data) < PROC_READ_BYTES // 2:
                    return data
        except OSError:
            if path in descriptors:
                os.close(descriptors.pop(path))
        return read_proc_file(path)
