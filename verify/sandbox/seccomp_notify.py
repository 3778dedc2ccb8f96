"""Seccomp user notifications: system calls that the launcher's filter suspends until the gate answers them."""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
lazy import fcntl

from verify.sandbox.procfs import read_proc_file

# From linux/seccomp.h.
_IOCTL_NOTIF_RECV = 0xC0502100
_IOCTL_NOTIF_SEND = 0xC0182101
_IOCTL_NOTIF_ID_VALID = 0x40082102
_IOCTL_NOTIF_ADDFD = 0x40182103
_IOCTL_NOTIF_SET_FLAGS = 0x40082104
_FLAG_SYNC_WAKE_UP = 1
_FLAG_CONTINUE = 1
_ADDFD_FLAG_SETFD = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # id, thread id, flags, number, architecture, instruction pointer, arguments
_RESPONSE = struct.Struct("=QqiI")  # id, return value, negated error number, flags
_ADDFD_REQUEST = struct.Struct("=QIIII")  # id, flags, source descriptor, target descriptor, descriptor flags

_AT_FDCWD = -100
_PATH_MAX = 4096
_ADDRESS_MASK = (1 << 56) - 1  # AArch64 ignores a pointer's top byte


def enable_synchronous_wakeup(listener: int) -> None:
    """Let the calling thread and the gate wake each other on the same CPU. Before Linux 6.6, do nothing."""
    with suppress(OSError):
        fcntl.ioctl(listener, _IOCTL_NOTIF_SET_FLAGS, _FLAG_SYNC_WAKE_UP)


@contextmanager
def _report_closed_descriptor() -> Iterator[None]:
    """Turn a missing entry of /proc/PID/fd into the EBADF that the kernel would return."""
    try:
        yield
    except FileNotFoundError:
        raise OSError(errno.EBADF, "") from None


class SeccompNotification:
    """A system call whose thread is blocked until it is answered. If that thread has died, an answer has no effect."""

    def __init__(self, listener: int, syscall_names: dict[int, str]) -> None:
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, buffer)
        self._listener = listener
        self._id, self.thread_id, _, number, _, _, *self.arguments = _NOTIFICATION.unpack(buffer)
        self.is_reviewed = number in syscall_names
        self.syscall_name = syscall_names.get(number, f"number {number}")

    def return_value(self, value: int = 0) -> None:
        self._send_response(value, 0, 0)

    def return_error(self, error_number: int) -> None:
        self._send_response(0, -error_number, 0)

    def continue_syscall(self) -> None:
        """Let the kernel run the call. Use only for observed calls: the arguments may change after they are read."""
        self._send_response(0, 0, _FLAG_CONTINUE)

    def inject_descriptor(self, descriptor: int, close_on_exec: bool, target_descriptor: int | None = None) -> int:
        """Duplicate the gate's `descriptor` into the calling process, and return its number there."""
        request_flags = 0 if target_descriptor is None else _ADDFD_FLAG_SETFD
        descriptor_flags = os.O_CLOEXEC if close_on_exec else 0
        request = _ADDFD_REQUEST.pack(self._id, request_flags, descriptor, target_descriptor or 0, descriptor_flags)
        return int(fcntl.ioctl(self._listener, _IOCTL_NOTIF_ADDFD, bytearray(request)))

    def get_int_argument(self, argument_index: int) -> int:
        """Return the argument at `argument_index` as a signed 32-bit C `int`."""
        return int((self.arguments[argument_index] + (1 << 31)) % (1 << 32) - (1 << 31))

    def read_memory(self, address: int, size: int) -> bytes:
        with self._open_memory(os.O_RDONLY) as memory:
            return os.pread(memory, size, address & _ADDRESS_MASK)

    def read_string(self, argument_index: int) -> bytes:
        """Return the NUL-terminated string that the argument at `argument_index` points to."""
        return self.read_memory(self.arguments[argument_index], _PATH_MAX).partition(b"\0")[0]

    def open_descriptor(self, number: int) -> int:
        """Return an O_PATH descriptor of the caller's open file `number`."""
        with _report_closed_descriptor():
            return os.open(f"/proc/{self.thread_id}/fd/{number}", os.O_PATH)

    def stat_descriptor(self, argument_index: int) -> os.stat_result:
        """Return the status of the caller's open file whose number is the argument at `argument_index`."""
        with _report_closed_descriptor():
            return os.stat(self.get_descriptor_path(argument_index))  # noqa: PTH116

    def read_descriptor_state(self, argument_index: int) -> tuple[int, int]:
        """Return the offset and the status flags of the open file whose number is at `argument_index`."""
        fields = read_proc_file(f"/proc/{self.thread_id}/fdinfo/{self.get_int_argument(argument_index)}").split()
        if not fields:
            raise OSError(errno.EBADF, "")
        return int(fields[1]), int(fields[3], 8)

    def write_memory(self, address: int, data: bytes) -> None:
        with self._open_memory(os.O_WRONLY) as memory:
            os.pwrite(memory, data, address & _ADDRESS_MASK)

    def get_descriptor_path(self, argument_index: int) -> str:
        return f"/proc/{self.thread_id}/fd/{self.get_int_argument(argument_index)}"

    def resolve_path_argument(self, descriptor_index: int | None, path_index: int | None) -> str:
        """Return the absolute sandbox path that the arguments at `descriptor_index` and `path_index` name together."""
        path = b"" if path_index is None else self.read_string(path_index)
        if path.startswith(b"/"):
            return os.fsdecode(path)
        if descriptor_index is None or self.get_int_argument(descriptor_index) == _AT_FDCWD:
            base_link = f"/proc/{self.thread_id}/cwd"
        else:
            base_link = self.get_descriptor_path(descriptor_index)
        try:
            base_path = os.readlink(base_link)  # noqa: PTH115 (pathlib is too slow for every read and write)
        except FileNotFoundError:
            raise OSError(errno.EBADF, "") from None
        return f"{base_path.rstrip('/')}/{os.fsdecode(path)}" if path else base_path

    @contextmanager
    def _open_memory(self, access_mode: int) -> Iterator[int]:
        descriptor = os.open(f"/proc/{self.thread_id}/mem", access_mode)
        try:
            # This fails if the thread has died, in which case its id may have been reused.
            fcntl.ioctl(self._listener, _IOCTL_NOTIF_ID_VALID, struct.pack("=Q", self._id))
            yield descriptor
        except OSError as error:
            if error.errno == errno.EIO:  # /proc/PID/mem reports an unmapped address this way
                raise OSError(errno.EFAULT, "") from None
            raise
        finally:
            os.close(descriptor)

    def _send_response(self, value: int, negated_error: int, flags: int) -> None:
        with suppress(FileNotFoundError):
            fcntl.ioctl(
                self._listener, _IOCTL_NOTIF_SEND, bytearray(_RESPONSE.pack(self._id, value, negated_error, flags))
            )
