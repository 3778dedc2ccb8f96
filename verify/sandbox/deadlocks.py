"""Find threads that wait for each other's pthread mutexes. Such threads look idle, and no timer can wake them.

Invariant: only a wait with no timeout, on memory that has the layout of a contended glibc mutex, counts as an edge.
"""

import graphlib
import re
import struct
from collections.abc import Iterable
from pathlib import Path

from verify.sandbox.blocking_calls import parse_blocked_call
from verify.sandbox.procfs import read_proc_file

_FUTEX_WAIT_OPERATIONS = (0, 128)  # FUTEX_WAIT and FUTEX_WAIT_PRIVATE; condition variables use FUTEX_WAIT_BITSET
_CONTENDED = 2  # the value of a mutex's lock word while a thread waits for it
_MUTEX_FIELDS = struct.Struct("iIiIi")  # __lock, __count, __owner, __nusers and __kind, on 64-bit targets
_MUTEX_KIND_MASK = 0x7F  # excludes the flags for process sharing and lock elision
_MAX_MUTEX_KIND = 3  # PTHREAD_MUTEX_ADAPTIVE_NP
_INNERMOST_THREAD_ID = re.compile(rb"^NSpid:.*\t(\d+)$", re.MULTILINE)


def has_mutex_deadlock(thread_directories: Iterable[str]) -> bool:
    """Return whether the idle threads at `thread_directories` in /proc form a cycle of mutex waiters and owners."""
    owner_ids_by_waiter_id = {}
    for directory in thread_directories:
        owner_id = _find_awaited_mutex_owner(directory)
        if owner_id and (match := _INNERMOST_THREAD_ID.search(read_proc_file(f"{directory}/status"))):
            owner_ids_by_waiter_id[int(match[1])] = [owner_id]
    try:
        graphlib.TopologicalSorter(owner_ids_by_waiter_id).prepare()
    except graphlib.CycleError:
        return True
    return False


def _find_awaited_mutex_owner(thread_directory: str) -> int | None:
    """Return the id, in the sandbox's PID namespace, of the thread that owns the mutex for which this one waits."""
    syscall_text = read_proc_file(f"{thread_directory}/syscall").decode()
    call = parse_blocked_call(syscall_text) if syscall_text else None
    if call is None or call.name != "futex":
        return None
    address, operation, expected_value, timeout_pointer, *_ = call.arguments
    if operation not in _FUTEX_WAIT_OPERATIONS or expected_value != _CONTENDED or timeout_pointer:
        return None
    try:
        with Path(thread_directory, "mem").open("rb", buffering=0) as memory:
            memory.seek(address)
            lock_word, _, owner_id, user_count, kind = _MUTEX_FIELDS.unpack(memory.read(_MUTEX_FIELDS.size))
    except OSError, struct.error:  # the thread has exited, or the futex is at the end of a mapping
        return None
    is_mutex = lock_word == _CONTENDED and user_count > 0 and kind & _MUTEX_KIND_MASK <= _MAX_MUTEX_KIND
    return owner_id if is_mutex else None
