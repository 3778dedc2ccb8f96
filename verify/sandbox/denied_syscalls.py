"""System calls that a sandbox fails although a production host would run them.

Every refusal is recorded with the name of its call, so that the checker does not blame the soul for its consequences.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from verify.datamodel.network import SandboxDenial
from verify.sandbox.file_calls import read_open_flags
from verify.sandbox.seccomp_notify import SeccompNotification

_BUBBLEWRAP_REMEDY = "Use the bubblewrap sandbox."
_AVOID_CALL_REMEDY = "Give the soul a setting that avoids this call, and set it in [boot.env]."
_EPOLL_REMEDY = 'Gate it with its epoll or poll backend, chosen in [boot.env]. For libuv, set UV_USE_IO_URING = "0".'

IPC_SYSCALLS = ("shmget", "semget", "msgget", "mq_open")  # they create objects that outlive the process
# The index of each call's process id. Without a PID namespace, that id could be a host process's.
PROCESS_ATTRIBUTE_CALLS = frozendict(
    prlimit64=0,
    sched_setaffinity=0,
    sched_setscheduler=0,
    sched_setparam=0,
    sched_setattr=0,
    setpriority=1,
    ioprio_set=1,
)
# The first argument with which these calls select one process, and not a group or a user.
_PROCESS_SELECTORS = frozendict(setpriority=0, ioprio_set=1)


class RefusedCallError(OSError):
    """The sandbox fails the current system call with `error_number`.

    `reason` completes "the call ...". `is_routine` marks an optional call that libc or a common tool makes
    on its own, so that its refusal explains a failed exit but no other violation.
    """

    def __init__(
        self, error_number: int, reason: str, remedy: str = _AVOID_CALL_REMEDY, *, is_routine: bool = False
    ) -> None:
        super().__init__(error_number, reason)
        self.reason = reason
        self.remedy = remedy
        self.is_routine = is_routine

    def build_denial(self, call_name: str) -> SandboxDenial:
        """Return the record of this refusal for the call named `call_name`."""
        return SandboxDenial(f"The sandbox refused the system call `{call_name}`, which {self.reason}.", self.remedy)


class _Refusal(NamedTuple):
    call_names: tuple[str, ...]
    error_number: int
    reason: str
    remedy: str = _AVOID_CALL_REMEDY
    is_routine: bool = False


_HOST_OBJECT_CALLS = (
    *IPC_SYSCALLS,
    *("shmat", "shmctl", "semop", "semtimedop", "semctl", "msgsnd", "msgrcv", "msgctl", "mq_unlink"),
    *("inotify_add_watch", "fanotify_init", "kill", "utime", "utimes", "futimesat"),
)
_PRIVILEGED_CALLS = (
    *("ptrace", "process_vm_writev", "pidfd_getfd", "unshare", "setns", "clone", "bpf"),
    *("keyctl", "add_key", "request_key", "perf_event_open", "userfaultfd", "syslog"),
)
_HOST_ACCESS_REASON = "Landlock cannot keep from the host"
# launcher.c decides for which arguments, and in which sandbox, each of these calls reaches the gate.
_REFUSALS = (
    _Refusal(("io_uring_setup",), errno.ENOSYS, "submits requests that the gate cannot observe", _EPOLL_REMEDY),
    _Refusal(("clone3",), errno.ENOSYS, "passes its flags in memory, where seccomp cannot check them"),
    _Refusal(_PRIVILEGED_CALLS, errno.EPERM, "could weaken the isolation"),
    _Refusal(("sendmsg", "sendmmsg"), errno.EOPNOTSUPP, "connects by TCP Fast Open"),
    _Refusal(_HOST_OBJECT_CALLS, errno.EPERM, _HOST_ACCESS_REASON, _BUBBLEWRAP_REMEDY),
    _Refusal(("ioctl",), errno.ENOTTY, _HOST_ACCESS_REASON, _BUBBLEWRAP_REMEDY, is_routine=True),  # cp tries FICLONE
)
_REFUSAL_BY_CALL = frozendict({name: refusal for refusal in _REFUSALS for name in refusal.call_names})
DENIED_SYSCALLS = frozenset(_REFUSAL_BY_CALL)


@contextmanager
def forward_errors(call: SeccompNotification) -> Iterator[None]:
    """Fail `call` with the error number of an OSError that its emulation raises. A refusal propagates."""
    try:
        yield
    except RefusedCallError:
        raise
    except OSError as error:
        call.return_error(error.errno or errno.EIO)


def build_refusal(call_name: str) -> RefusedCallError:
    """Return the error for one of `DENIED_SYSCALLS`, or for a call that is newer than the launcher's filter."""
    refusal = _REFUSAL_BY_CALL.get(call_name)
    if refusal is None:
        return RefusedCallError(errno.ENOSYS, "is newer than those that the sandbox is known to confine")
    return RefusedCallError(refusal.error_number, refusal.reason, refusal.remedy, is_routine=refusal.is_routine)


def require_own_process(call: SeccompNotification) -> None:
    """Raise RefusedCallError unless `call`, one of `PROCESS_ATTRIBUTE_CALLS`, targets the caller's own process."""
    target_id = call.get_int_argument(PROCESS_ATTRIBUTE_CALLS[call.syscall_name])
    selects_process = (
        call.syscall_name not in _PROCESS_SELECTORS or call.get_int_argument(0) == _PROCESS_SELECTORS[call.syscall_name]
    )
    is_own_thread = target_id == 0 or Path(f"/proc/{call.thread_id}/task/{target_id}").exists()
    if not (selects_process and is_own_thread):
        raise RefusedCallError(errno.EPERM, "targets another process", _BUBBLEWRAP_REMEDY)


def require_confined_truncation(call: SeccompNotification) -> None:
    """Raise RefusedCallError if `call` could truncate a file without opening it for writing.

    Landlock allows that on any readable file before ABI 3. The flags of openat2 could change after they are read.
    """
    truncates_read_only = call.syscall_name in ("open", "openat") and (
        read_open_flags(call) & (os.O_ACCMODE | os.O_TRUNC) == os.O_TRUNC
    )
    if truncates_read_only or call.syscall_name in ("truncate", "openat2"):
        error_number = errno.ENOSYS if call.syscall_name == "openat2" else errno.EPERM
        remedy = "Use the bubblewrap sandbox, or Linux 6.2 or later."
        raise RefusedCallError(error_number, "this kernel's Landlock cannot keep from the host", remedy)


def build_process_group_denial(call_name: str) -> SandboxDenial:
    """Return the record of a `setsid` or `setpgid` that reported success and had no effect."""
    cause = f"The system call `{call_name}` has no effect under Landlock, where one process group holds every process."
    return SandboxDenial(cause, _BUBBLEWRAP_REMEDY)
