"""The system calls in which a thread can wait for an event, and the call in which a thread is blocked."""

import os
import platform
import stat
from typing import NamedTuple

# Each call's number on x86-64 and on AArch64.
_CALL_NUMBERS = frozendict[str, tuple[int, int | None]](
    accept=(43, 202),
    accept4=(288, 242),
    clock_nanosleep=(230, 115),
    connect=(42, 203),
    epoll_pwait=(281, 22),
    epoll_pwait2=(441, 441),
    epoll_wait=(232, None),
    fcntl=(72, 25),
    flock=(73, 32),
    futex=(202, 98),
    futex_wait=(455, 455),
    futex_waitv=(449, 449),
    io_getevents=(208, 4),
    io_pgetevents=(333, 292),
    mq_timedreceive=(243, 183),
    mq_timedsend=(242, 182),
    msgrcv=(70, 188),
    msgsnd=(69, 189),
    nanosleep=(35, 101),
    open=(2, None),
    openat=(257, 56),
    openat2=(437, 437),
    pause=(34, None),
    poll=(7, None),
    ppoll=(271, 73),
    pselect6=(270, 72),
    read=(0, 63),
    readv=(19, 65),
    recvfrom=(45, 207),
    recvmmsg=(299, 243),
    recvmsg=(47, 212),
    restart_syscall=(219, 128),
    rt_sigsuspend=(130, 133),
    rt_sigtimedwait=(128, 137),
    select=(23, None),
    semop=(65, 193),
    semtimedop=(220, 192),
    sendfile=(40, 71),
    sendmmsg=(307, 269),
    sendmsg=(46, 211),
    sendto=(44, 206),
    splice=(275, 76),
    tee=(276, 77),
    vmsplice=(278, 75),
    wait4=(61, 260),
    waitid=(247, 95),
    write=(1, 64),
    writev=(20, 66),
)
# These wait for an event on a pipe, socket or terminal. On a regular file they wait for disk I/O, which is not
# idle.
_DESCRIPTOR_CALLS = frozenset({"read", "readv", "write", "writev", "sendfile"})
_UINT32_MASK = 0xFFFFFFFF  # a descriptor is the low half of its register


def _index_call_names() -> frozendict[int | None, str]:
    column = 1 if platform.machine() == "aarch64" else 0
    return frozendict({numbers[column]: name for name, numbers in _CALL_NUMBERS.items()})


_CALL_NAMES = _index_call_names()


class BlockedCall(NamedTuple):
    """The system call in which a thread sleeps. `number` is -1 outside any call, as in a page fault."""

    number: int
    arguments: list[int]

    @property
    def name(self) -> str | None:
        """The name of the system call, or None if it cannot wait for an event."""
        return _CALL_NAMES.get(self.number)

    def is_event_wait(self, thread_directory: str) -> bool:
        """Return whether the thread at `thread_directory` in /proc is blocked until an event occurs."""
        if self.name not in _DESCRIPTOR_CALLS:
            return self.name is not None
        try:
            status = os.stat(f"{thread_directory}/fd/{self.arguments[0] & _UINT32_MASK}")  # noqa: PTH116
        except OSError:  # another thread closed the descriptor, and the call still waits
            return True
        return not stat.S_ISREG(status.st_mode)


def parse_blocked_call(text: str) -> BlockedCall | None:
    """Parse the contents of /proc/PID/task/TID/syscall. Return None if the thread is running."""
    number, *registers = text.split()
    if number == "running":
        return None
    return BlockedCall(int(number), [int(register, 16) for register in registers])
