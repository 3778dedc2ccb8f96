"""Decode a soul's file system calls into values, and apply injected faults to them."""

import errno
import os
import struct
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from msgspec import Struct

from verify.sandbox.libc import OPEN_HOW, RESOLVE_IN_ROOT
from verify.sandbox.seccomp_notify import SeccompNotification

FileOperationName = Literal[
    "open", "read", "write", "fsync", "sync", "close", "rename", "unlink", "truncate", "mkdir", "link"
]


class FileCall(Struct, frozen=True):
    """A system call that has not run yet. Paths are absolute, as seen in the sandbox."""

    name: FileOperationName
    path: str
    thread_id: int
    new_path: str = ""  # the destination of a rename or link
    is_write_mode: bool = False  # this field and the next two are the flags of an open
    is_truncating: bool = False
    is_creating: bool = False
    byte_count: int = 0  # the size of the data passed to a write
    is_synchronous: bool = False  # an open with O_DSYNC or O_SYNC
    syncs_filesystem: bool = False  # syncfs or sync, which flush every file

    def is_under_any(self, directories: Collection[str]) -> bool:
        """Return whether the call affects a path under one of `directories`.

        mkdir and link calls never match: only the backends inspect them.
        """
        if self.syncs_filesystem and any(is_path_under(directory, self.path.rstrip("/")) for directory in directories):
            return True
        if self.name in ("mkdir", "link"):
            return False
        return any(is_path_under(self.path, root) or is_path_under(self.new_path, root) for root in directories)


class FailCall(Struct, frozen=True):
    """Fail the call with `errno`."""

    errno: int


class ShortWrite(Struct, frozen=True):
    """Write only `byte_count` bytes and return that count. A file-to-file copy fails with ENOSPC instead."""

    byte_count: int


class KillBeforeCall(Struct, frozen=True):
    """Kill the soul before the call runs."""


FileCallHandler = Callable[[FileCall], FailCall | ShortWrite | KillBeforeCall | None]  # None lets the call run

type _PathIndexes = tuple[int | None, int | None]  # the argument indexes of a descriptor and of a path
_BY_DESCRIPTOR = (0, None)
_BY_PATH = (None, 0)
_BY_RELATIVE_PATH = (0, 1)
_SYSCALL_GROUPS: tuple[tuple[FileOperationName, _PathIndexes, str], ...] = (
    ("open", _BY_PATH, "open creat"),
    ("open", _BY_RELATIVE_PATH, "openat openat2"),
    ("read", _BY_DESCRIPTOR, "read readv pread64 preadv preadv2"),
    ("write", _BY_DESCRIPTOR, "write writev pwrite64 pwritev pwritev2 sendfile"),
    ("write", (2, None), "copy_file_range"),
    ("fsync", _BY_DESCRIPTOR, "fsync fdatasync syncfs"),
    ("sync", (None, None), "sync"),
    ("close", _BY_DESCRIPTOR, "close"),
    ("rename", _BY_PATH, "rename"),
    ("rename", _BY_RELATIVE_PATH, "renameat renameat2"),
    ("unlink", _BY_PATH, "unlink rmdir"),
    ("unlink", _BY_RELATIVE_PATH, "unlinkat"),
    ("truncate", _BY_PATH, "truncate"),
    ("truncate", _BY_DESCRIPTOR, "ftruncate"),
    ("mkdir", _BY_PATH, "mkdir"),
    ("mkdir", _BY_RELATIVE_PATH, "mkdirat"),
    ("link", _BY_PATH, "link"),
    ("link", _BY_RELATIVE_PATH, "linkat"),
)
_SIGNATURES = {
    syscall_name: (operation, path_indexes)
    for operation, path_indexes, syscall_names in _SYSCALL_GROUPS
    for syscall_name in syscall_names.split()
}
FILE_CALLS = frozenset(_SIGNATURES)
_COPY_SIZE_INDEXES = {"sendfile": 3, "copy_file_range": 4}  # the argument index of each copy call's size
_IOVEC = struct.Struct("QQ")  # address, size
_MAX_IOVEC_COUNT = 1024  # IOV_MAX
MAX_FILE_OFFSET = (1 << 63) - 1  # a larger register value is negative; -1 selects the file's own offset
_LIBC_TAG = 0x67617465  # the sixth argument of a flush whose descriptor redirect.c has validated


def is_path_under(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory + "/")


def decode_file_call(notification: SeccompNotification) -> FileCall | None:
    """Decode `notification`. Return None for a socket or pipe, and for arguments that the kernel will reject."""
    name, path_indexes = _SIGNATURES[notification.syscall_name]
    if name == "sync":
        return FileCall(name, "/", notification.thread_id, syncs_filesystem=True)
    try:
        path = notification.resolve_path_argument(*path_indexes)
        if not path.startswith("/"):
            return None
        path = os.path.normpath(path.removesuffix(" (deleted)"))
        match name:
            case "open":
                return _decode_open(notification, path)
            case "fsync":
                return _decode_flush(notification, path)
            case "write":
                return FileCall(name, path, notification.thread_id, byte_count=_get_write_size(notification))
            case "rename" | "link":
                new_path_indexes = (None, 1) if path_indexes == _BY_PATH else (2, 3)
                new_path = notification.resolve_path_argument(*new_path_indexes)
                return FileCall(name, path, notification.thread_id, os.path.normpath(new_path))
            case _:
                return FileCall(name, path, notification.thread_id, is_creating=name == "mkdir")
    except OSError, struct.error:
        return None


def read_open_flags(notification: SeccompNotification) -> int:
    """Return the flags of an open, creat, openat or openat2 call."""
    match notification.syscall_name:
        case "creat":
            return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        case "openat2":
            return _read_open_how(notification)[0]
        case "openat":
            return notification.get_int_argument(2)
        case _:
            return notification.get_int_argument(1)


def _read_open_how(notification: SeccompNotification) -> tuple[int, ...]:
    return OPEN_HOW.unpack(notification.read_memory(notification.arguments[2], OPEN_HOW.size))


def _decode_open(notification: SeccompNotification, path: str) -> FileCall:
    if notification.syscall_name == "openat2" and _read_open_how(notification)[2] & RESOLVE_IN_ROOT:
        path_in_root = os.path.normpath("/" + os.fsdecode(notification.read_string(1)).lstrip("/"))
        path = os.path.normpath(f"{notification.resolve_path_argument(0, None).rstrip('/')}{path_in_root}")
    flags = read_open_flags(notification)
    return FileCall(
        "open",
        path,
        notification.thread_id,
        is_write_mode=bool(flags & os.O_ACCMODE),
        is_truncating=bool(flags & os.O_TRUNC),
        is_creating=bool(flags & os.O_CREAT) or flags & os.O_TMPFILE == os.O_TMPFILE,
        is_synchronous=bool(flags & os.O_DSYNC),
    )


def _decode_flush(notification: SeccompNotification, path: str) -> FileCall | None:
    if not _is_validated_flush(notification):
        _, flags = notification.read_descriptor_state(0)
        if flags & os.O_PATH:
            return None
    return FileCall("fsync", path, notification.thread_id, syncs_filesystem=notification.syscall_name == "syncfs")


def _is_validated_flush(notification: SeccompNotification) -> bool:
    """Return whether `notification` is a valid flush, which `skip_validated_flushes` in launcher.c would skip."""
    name, _ = _SIGNATURES[notification.syscall_name]
    return name == "sync" or (name == "fsync" and notification.arguments[5] == _LIBC_TAG)


def _get_write_size(notification: SeccompNotification) -> int:
    if notification.syscall_name in _COPY_SIZE_INDEXES:
        return int(notification.arguments[_COPY_SIZE_INDEXES[notification.syscall_name]])
    return sum(size for _, size in _list_write_buffers(notification))


def apply_file_call_action(notification: SeccompNotification, action: FailCall | ShortWrite | None) -> None:
    """Answer `notification` with the injected fault `action`, or as the kernel would if `action` is None."""
    try:
        if isinstance(action, FailCall):
            _fail_call(notification, action.errno)
        elif action and notification.syscall_name in _COPY_SIZE_INDEXES:
            notification.return_error(errno.ENOSPC)
        elif action and _SIGNATURES[notification.syscall_name][0] == "write":
            notification.return_value(_write_prefix(notification, action.byte_count))
        elif _is_validated_flush(notification):
            notification.return_value()
        else:
            notification.continue_syscall()
    except OSError as error:
        notification.return_error(error.errno or errno.EIO)


def _fail_call(notification: SeccompNotification, error_number: int) -> None:
    if notification.syscall_name == "close":  # a failed close still releases the file and its locks
        with Path(os.devnull).open("rb") as null_file:
            notification.inject_descriptor(
                null_file.fileno(), close_on_exec=True, target_descriptor=notification.get_int_argument(0)
            )
    notification.return_error(error_number)


def _list_write_buffers(notification: SeccompNotification) -> list[tuple[int, int]]:
    """Return the address and size of each buffer of a write call."""
    _, address, count, *_ = notification.arguments
    if "writev" not in notification.syscall_name:
        return [(address, count)]
    return list(_IOVEC.iter_unpack(notification.read_memory(address, _IOVEC.size * min(count, _MAX_IOVEC_COUNT))))


def _write_prefix(notification: SeccompNotification, byte_count: int) -> int:
    """Write the first `byte_count` bytes of a write call, and return the number written.

    The gate cannot move the soul's file offset, since containers deny pidfd_getfd. It reopens the file, writes, and
    replaces the soul's descriptor with its own.
    """
    data = b""
    for address, buffer_size in _list_write_buffers(notification):
        data += notification.read_memory(address, min(buffer_size, byte_count - len(data)))
    offset, flags = notification.read_descriptor_state(0)
    descriptor = os.open(notification.get_descriptor_path(0), flags & (os.O_ACCMODE | os.O_APPEND) | os.O_NONBLOCK)
    try:
        if notification.syscall_name.startswith("pwrite") and notification.arguments[3] <= MAX_FILE_OFFSET:
            return os.pwrite(descriptor, data, notification.arguments[3])
        os.lseek(descriptor, offset, os.SEEK_SET)
        written_count = os.write(descriptor, data)
        if not flags & os.O_APPEND:
            notification.inject_descriptor(
                descriptor, bool(flags & os.O_CLOEXEC), target_descriptor=notification.get_int_argument(0)
            )
        return written_count
    finally:
        os.close(descriptor)
