"""The file that binding a Unix socket to a path creates. The gate emulates `bind`, so it creates that file too."""

import errno
import os
import re
import stat
from pathlib import Path

from verify.sandbox.interface import Workspace
from verify.sandbox.libc import open_in_root
from verify.sandbox.procfs import read_proc_file
from verify.sandbox.seccomp_notify import SeccompNotification

_ALL_PERMISSIONS = 0o777
_UMASK_FIELD = re.compile(rb"Umask:\t(\d+)")


def create_socket_file(call: SeccompNotification, bound_path: bytes, workspace: Workspace) -> None:
    """Create `bound_path` if it is in `workspace`. Raise EADDRINUSE if it exists, as it does after a SIGKILL.

    An empty `bound_path` is an abstract address. A path elsewhere, such as in /run, is bound without a file.
    """
    if not bound_path:
        return
    path = Path(call.resolve_path_argument(None, None), os.fsdecode(bound_path))
    if not workspace.is_mounted_path(str(path)):
        return
    directory = open_in_root(f"/proc/{call.thread_id}/root", str(path.parent), os.O_PATH | os.O_DIRECTORY)
    try:
        if workspace.is_mounted_path(str(Path(f"/proc/self/fd/{directory}").readlink())):
            os.mknod(path.name, stat.S_IFSOCK | _get_socket_permissions(call), dir_fd=directory)
    except FileExistsError:
        raise OSError(errno.EADDRINUSE, "") from None
    finally:
        os.close(directory)


def _get_socket_permissions(call: SeccompNotification) -> int:
    """Return the permissions that the caller's umask leaves."""
    match = _UMASK_FIELD.search(read_proc_file(f"/proc/{call.thread_id}/status"))
    if not match:  # the caller has exited
        raise OSError(errno.ESRCH, "")
    return _ALL_PERMISSIONS & ~int(match[1], 8)


def has_socket_file(call: SeccompNotification, socket_path: bytes) -> bool:
    """Return whether `socket_path`, as the caller resolves it, is a socket file. It may have no listener."""
    path = Path(call.resolve_path_argument(None, None), os.fsdecode(socket_path))
    try:
        descriptor = open_in_root(f"/proc/{call.thread_id}/root", str(path), os.O_PATH)
    except OSError:
        return False
    try:
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    finally:
        os.close(descriptor)
