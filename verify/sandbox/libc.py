"""Linux functions that `os` lacks, or that some Python builds omit, called through libc."""

import os
import struct
from functools import cache
from pathlib import Path
from typing import BinaryIO
lazy import ctypes

_MFD_CLOEXEC = 1
_AT_FDCWD = -100
_SYS_OPENAT2 = 437  # the same on every architecture
RESOLVE_IN_ROOT = 0x10
OPEN_HOW = struct.Struct("=QQQ")  # flags, mode, resolve


def create_memory_file(name: str, content: bytes) -> BinaryIO:
    """Return an open in-memory file that holds `content`. conda-forge's Python has no `os.memfd_create`."""
    file = os.fdopen(_call_libc("memfd_create", name.encode(), _MFD_CLOEXEC), "wb")
    file.write(content)
    file.flush()
    return file


def open_in_root(root: str, path: str, flags: int) -> int:
    """Open `path` as a process whose root directory is `root` would resolve it, and return the descriptor."""
    root_descriptor = os.open(root, os.O_PATH)
    try:
        open_how = OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, RESOLVE_IN_ROOT)
        while True:
            try:
                return _call_libc("syscall", _SYS_OPENAT2, root_descriptor, os.fsencode(path), open_how, len(open_how))
            except BlockingIOError:  # a rename anywhere on the host raced with a `..` in `path`
                continue
    finally:
        os.close(root_descriptor)


def set_file_times(path: Path, timespecs: bytes | None) -> None:
    """Call utimensat with the raw `timespecs`, which unlike `os.utime` keeps UTIME_NOW and UTIME_OMIT."""
    _call_libc("utimensat", _AT_FDCWD, os.fsencode(path), timespecs, 0)


@cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call_libc(function_name: str, *arguments: int | bytes | None) -> int:
    """Return the function's result, or raise OSError if it is negative."""
    long_arguments = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_load_libc(), function_name)(*long_arguments)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result
