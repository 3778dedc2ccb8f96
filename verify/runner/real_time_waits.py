"""Find the timed waits that follow real time instead of the virtual clock.

The code after such a wait has not run, however far the virtual clock has advanced. A live thread that cannot be
inspected counts as such a wait, so a failure to read /proc never hides one.
"""

import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from verify.sandbox.blocking_calls import parse_blocked_call
from verify.sandbox.idle_detection import IdleThread
from verify.sandbox.process import SandboxedProcess

# build/clock marks its own waits: these bytes follow the timeout structure, and a timerfd has exactly these flags.
_VIRTUAL_TIMEOUT_MARKER = struct.pack("=Q", 0x6B636F6C63746167)
_VIRTUAL_TIMERFD_FLAGS = 2
_TIMEOUT_STRUCT = struct.Struct("=qq")  # timespec or timeval

_WALL_CLOCK_IDS = (0, 5, 8, 11)  # CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_REALTIME_ALARM and CLOCK_TAI
_TIMER_ABSTIME = 1
_FUTEX_WAIT = 0  # the only operation with a relative timeout
_FUTEX_LOCK_PI = 6  # always uses CLOCK_REALTIME
_FUTEX_OPERATION_MASK = 0x7F
_FUTEX_CLOCK_REALTIME = 256
_INT32_MASK = 0xFFFFFFFF
_INT32_SIGN_BIT = 1 << 31
_UNTAGGED_ADDRESS_MASK = (1 << 56) - 1  # arm64 may keep a tag in a pointer's top byte

# A thread that ticks fast may be running at any one sample.
_MAX_SYSCALL_SAMPLE_COUNT = 20
_SYSCALL_SAMPLE_INTERVAL_SECONDS = 0.0001
_MAX_PROC_FILE_BYTES = 1 << 16
_TIMERFD_INFO = re.compile(r"clockid: (\d+).*settime flags: (\d+)\nit_value: \((\d+), (\d+)\)", re.DOTALL)

type TimeoutEncoding = Literal[
    "ms", "timespec", "timeval", "date", "sleep", "futex", "futex2", "receive", "send", "unknown"
]
# For each system call that can wait with a timeout: how the timeout is encoded, and the index of its argument.
_TIMED_CALLS: dict[str, tuple[TimeoutEncoding, int]] = {
    "nanosleep": ("timespec", 0),
    "clock_nanosleep": ("sleep", 2),
    "poll": ("ms", 2),
    "ppoll": ("timespec", 2),
    "select": ("timeval", 4),
    "pselect6": ("timespec", 4),
    "epoll_wait": ("ms", 3),
    "epoll_pwait": ("ms", 3),
    "epoll_pwait2": ("timespec", 3),
    "futex": ("futex", 3),
    "futex_waitv": ("futex2", 3),
    "futex_wait": ("futex2", 4),
    "rt_sigtimedwait": ("timespec", 2),
    "semtimedop": ("timespec", 3),
    "mq_timedsend": ("date", 4),
    "mq_timedreceive": ("date", 4),
    "io_getevents": ("timespec", 4),
    "io_pgetevents": ("timespec", 4),
    "read": ("receive", 0),
    "readv": ("receive", 0),
    "accept": ("receive", 0),
    "accept4": ("receive", 0),
    "recvfrom": ("receive", 0),
    "recvmsg": ("receive", 0),
    "recvmmsg": ("receive", 0),
    "write": ("send", 0),
    "writev": ("send", 0),
    "sendto": ("send", 0),
    "sendmsg": ("send", 0),
    "restart_syscall": ("unknown", 0),
}

type WaitIdentity = tuple[object, ...]  # constant for the duration of one wait
# Takes a socket descriptor of the probed process and whether it is sending. Returns the timeout in seconds, or 0.
type SocketTimeoutGetter = Callable[[int, bool], float]


class AbsoluteDeadline(NamedTuple):
    is_wall_clock: bool  # otherwise it is on the monotonic clock
    seconds: float


class RealTimeWait(NamedTuple):
    identity: WaitIdentity
    description: str
    timeout_seconds: float  # an upper bound in real time, or 0 if unknown
    absolute_deadline: AbsoluteDeadline | None = None


class _Timeout(NamedTuple):
    seconds: float
    absolute_deadline: AbsoluteDeadline | None = None


class RealTimeWaitDetector:
    def __init__(self, process: SandboxedProcess, query_socket_timeout: SocketTimeoutGetter) -> None:
        self._process = process
        self._pid = process.pid
        self._query_socket_timeout = query_socket_timeout
        self._socket_timeouts: dict[WaitIdentity, float] = {}
        self._cleared_threads: set[IdleThread] = set()  # still in a wait that was found not to follow real time
        self._probe_thread_paths: set[str] = set()

    def find_waits(self) -> list[RealTimeWait]:
        waits: list[RealTimeWait] = []
        threads = self._process.list_threads()
        # Descriptors are read through a process's last thread, because a first thread that has exited lists none.
        last_thread_paths = {pid: thread_path for pid, thread_path, _ in threads}
        self._cleared_threads.intersection_update(threads)
        for thread in threads:
            pid, thread_path, _ = thread
            location = "" if pid == self._pid else " in a child process"
            try:
                if wait := self._inspect_thread(thread, location):
                    waits.append(wait)
                if self._process.has_created_timerfd and thread_path == last_thread_paths[pid]:
                    waits.extend(_iter_timerfd_waits(thread_path, location))
            except OSError, struct.error:
                if _is_thread_alive(thread_path):
                    description = f"something that the gate may not read in /proc{location}"
                    waits.append(RealTimeWait((thread_path,), description, 0))
        return waits

    def _inspect_thread(self, thread: IdleThread, location: str) -> RealTimeWait | None:
        _, thread_path, context_switches = thread
        wait = None
        if thread not in self._cleared_threads and thread_path not in self._probe_thread_paths:
            wait = self._read_thread_wait(thread_path, location)
        if context_switches and not wait:  # without that count, one wait cannot be told from the next
            self._cleared_threads.add(thread)
        return wait

    def _read_thread_wait(self, thread_path: str, location: str) -> RealTimeWait | None:
        for _ in range(_MAX_SYSCALL_SAMPLE_COUNT):
            if call := parse_blocked_call(_read_proc_text(f"{thread_path}/syscall")):
                break
            time.sleep(_SYSCALL_SAMPLE_INTERVAL_SECONDS)
        else:
            return RealTimeWait((thread_path,), f"a thread that is never seen waiting{location}", 0)
        if call.name not in _TIMED_CALLS:
            return None
        timeout = self._decode_timeout(thread_path, call.name, call.arguments)
        if timeout is None:
            return None
        identity = (thread_path, call.name, *call.arguments, _read_context_switch_count(thread_path))
        description = f"`{call.name}`{location}, called in a way that the soul's clock does not reach"
        return RealTimeWait(identity, description, timeout.seconds, timeout.absolute_deadline)

    def _decode_timeout(self, thread_path: str, syscall_name: str, arguments: list[int]) -> _Timeout | None:
        """Return the call's real-time timeout, or None if it has no timeout or follows the virtual clock."""
        encoding, index = _TIMED_CALLS[syscall_name]
        argument = arguments[index]
        match encoding:
            case "unknown":
                return _Timeout(0.0)
            case "ms":
                is_infinite = argument & _INT32_SIGN_BIT
                return None if is_infinite else _Timeout((argument & _INT32_MASK) / 1000)
            case "receive" | "send":
                seconds = self._get_socket_timeout(thread_path, argument & _INT32_MASK, encoding == "send")
                return _Timeout(seconds) if seconds else None
            case _:
                return _decode_struct_timeout(thread_path, encoding, arguments, index)

    def _get_socket_timeout(self, thread_path: str, descriptor: int, is_sending: bool) -> float:
        """Return the timeout, or 0. /proc does not show it, so the probe reads it from sockets in its own process."""
        socket_name = _read_link(f"{thread_path}/fd/{descriptor}")
        if not socket_name.startswith("socket:"):
            return 0
        if _read_proc_text(f"{thread_path}/comm") == "gate-probe\n":
            self._probe_thread_paths.add(thread_path)
            return 0
        is_shared_with_probe = socket_name == _read_link(f"/proc/{self._pid}/fd/{descriptor}")
        if not (is_shared_with_probe or thread_path.startswith(f"/proc/{self._pid}/")):
            return 0
        identity = (thread_path, socket_name, is_sending, _read_context_switch_count(thread_path))
        if identity not in self._socket_timeouts:
            self._socket_timeouts[identity] = self._query_socket_timeout(descriptor, is_sending)
        return self._socket_timeouts[identity]


def _decode_struct_timeout(
    thread_path: str, encoding: TimeoutEncoding, arguments: list[int], index: int
) -> _Timeout | None:
    """Decode the timeout that `arguments[index]` points to."""
    address = arguments[index]
    if not address:
        return None
    seconds = _read_unmarked_timeout(thread_path, address, encoding)
    if seconds is None:
        return None
    deadline = _decode_absolute_deadline(seconds, encoding, arguments, index)
    if deadline is None:
        return _Timeout(seconds)
    return _Timeout(max(0, seconds - _get_real_time(deadline.is_wall_clock)), deadline)


def _read_unmarked_timeout(thread_path: str, address: int, encoding: TimeoutEncoding) -> float | None:
    """Return the seconds in the structure at `address`, or None if it belongs to the virtual clock."""
    byte_count = _TIMEOUT_STRUCT.size + len(_VIRTUAL_TIMEOUT_MARKER)
    descriptor = os.open(f"{thread_path}/mem", os.O_RDONLY)
    try:
        data = os.pread(descriptor, byte_count, address & _UNTAGGED_ADDRESS_MASK)
    finally:
        os.close(descriptor)
    seconds, fraction = _TIMEOUT_STRUCT.unpack_from(data)
    if data[_TIMEOUT_STRUCT.size :] == _VIRTUAL_TIMEOUT_MARKER:
        return None
    units_per_second = 1e6 if encoding == "timeval" else 1e9
    return float(seconds + fraction / units_per_second)


def _decode_absolute_deadline(
    seconds: float, encoding: TimeoutEncoding, arguments: list[int], index: int
) -> AbsoluteDeadline | None:
    """Return `seconds` as a deadline on the call's clock, or None if the call takes it as a duration."""
    if encoding == "date":
        return AbsoluteDeadline(True, seconds)
    if encoding == "sleep" and arguments[1] & _TIMER_ABSTIME:
        return AbsoluteDeadline(_is_wall_clock_id(arguments[0]), seconds)
    if encoding == "futex2":
        return AbsoluteDeadline(_is_wall_clock_id(arguments[index + 1]), seconds)
    if encoding == "futex":
        operation = arguments[1] & _FUTEX_OPERATION_MASK
        if operation != _FUTEX_WAIT:
            return AbsoluteDeadline(operation == _FUTEX_LOCK_PI or bool(arguments[1] & _FUTEX_CLOCK_REALTIME), seconds)
    return None


def _is_wall_clock_id(argument: int) -> bool:
    return (argument & _INT32_MASK) in _WALL_CLOCK_IDS


def _get_real_time(is_wall_clock: bool) -> float:
    return time.time() if is_wall_clock else time.monotonic()


def _iter_timerfd_waits(thread_path: str, location: str) -> Iterator[RealTimeWait]:
    for descriptor in os.listdir(f"{thread_path}/fd"):  # noqa: PTH208
        if _read_link(f"{thread_path}/fd/{descriptor}") != "anon_inode:[timerfd]":
            continue
        match = _TIMERFD_INFO.search(_read_proc_text(f"{thread_path}/fdinfo/{descriptor}"))
        if not match:
            continue
        flags = int(match[2], 8)
        remaining_seconds = int(match[3]) + int(match[4]) / 1e9
        if not remaining_seconds or flags == _VIRTUAL_TIMERFD_FLAGS:
            continue
        deadline = None
        if flags & _TIMER_ABSTIME:
            is_wall_clock = _is_wall_clock_id(int(match[1]))
            deadline = AbsoluteDeadline(is_wall_clock, remaining_seconds + _get_real_time(is_wall_clock))
        identity = (thread_path, descriptor, round(time.monotonic() + remaining_seconds))
        yield RealTimeWait(identity, f"a timerfd{location} that was set without libc", remaining_seconds, deadline)


def _read_context_switch_count(thread_path: str) -> str:
    status = _read_proc_text(f"{thread_path}/status")
    return status.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0]


def _is_thread_alive(thread_path: str) -> bool:
    try:
        return not re.search(r"\nState:\t[ZX]", _read_proc_text(f"{thread_path}/status"))
    except FileNotFoundError, ProcessLookupError:
        return False
    except OSError:
        return True


def _read_link(path: str) -> str:
    try:
        return os.readlink(path)  # noqa: PTH115
    except FileNotFoundError:  # the descriptor was closed
        return ""


def _read_proc_text(path: str) -> str:
    """Read a file that the kernel generates in one read. Unlike `read_proc_file`, raise OSError on failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MAX_PROC_FILE_BYTES).decode(errors="replace")
    finally:
        os.close(descriptor)
