"""System calls that change a file's mode, owner, timestamps or extended attributes, run by the gate for the soul.

Landlock does not mediate these calls, and under bubblewrap a soul started by root owns the host's device nodes. The
gate opens the target as the soul would resolve it, and changes that open file only if it is in the workspace, so the
soul cannot substitute another file in between.
"""

import errno
import os
import re
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from verify.sandbox.denied_syscalls import RefusedCallError
from verify.sandbox.interface import Workspace
from verify.sandbox.libc import open_in_root, set_file_times
from verify.sandbox.seccomp_notify import SeccompNotification

_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_MODE_MASK = 0o1777  # without set-user-ID and set-group-ID, which would take effect on the host
_UNCHANGED_ID = -1
_TIMESPEC_PAIR = struct.Struct("=4q")
_MAX_XATTR_BYTES = 65536  # XATTR_SIZE_MAX
_OWN_DESCRIPTOR_PATH = re.compile(r"/(?:proc/self|dev)/fd/(\d+)")
_ANONYMOUS_FILE_PREFIXES = ("socket:", "pipe:", "/memfd:")

# Takes the notification, a path to the open target, and the index of the call's first operand.
type _Operation = Callable[[SeccompNotification, Path, int], None]


class _Signature(NamedTuple):
    """The operation of a system call, and the indexes of its arguments."""

    operation: _Operation
    descriptor_index: int | None
    path_index: int | None
    operand_index: int
    flags_index: int | None = None
    follows_symlinks: bool = True


def _change_mode(call: SeccompNotification, target: Path, operand_index: int) -> None:
    target.chmod(call.arguments[operand_index] & _MODE_MASK)


def _change_owner(call: SeccompNotification, target: Path, operand_index: int) -> None:
    """Accept the file's current owner and group. The sandbox has no other user."""
    status = target.stat()
    keeps_owner = call.get_int_argument(operand_index) in (_UNCHANGED_ID, status.st_uid)
    keeps_group = call.get_int_argument(operand_index + 1) in (_UNCHANGED_ID, status.st_gid)
    if not (keeps_owner and keeps_group):
        raise RefusedCallError(errno.EPERM, "gives a file to another user or group")


def _change_times(call: SeccompNotification, target: Path, operand_index: int) -> None:
    address = call.arguments[operand_index]
    set_file_times(target, call.read_memory(address, _TIMESPEC_PAIR.size) if address else None)


def _set_attribute(call: SeccompNotification, target: Path, operand_index: int) -> None:
    _require_regular_file(target)
    size = call.arguments[operand_index + 2]
    if size > _MAX_XATTR_BYTES:
        raise OSError(errno.E2BIG, "")
    value = call.read_memory(call.arguments[operand_index + 1], size)
    os.setxattr(target, call.read_string(operand_index), value, call.get_int_argument(operand_index + 3))


def _remove_attribute(call: SeccompNotification, target: Path, operand_index: int) -> None:
    os.removexattr(target, call.read_string(operand_index))


def _require_regular_file(target: Path) -> None:
    """Refuse directories, since later trials reuse those of the workspace and would inherit the attribute."""
    if not stat.S_ISREG(target.stat().st_mode):
        raise RefusedCallError(errno.EOPNOTSUPP, "sets an extended attribute on a directory or a special file")


METADATA_CALLS = frozendict(
    chmod=_Signature(_change_mode, None, 0, 1),
    fchmod=_Signature(_change_mode, 0, None, 1),
    fchmodat=_Signature(_change_mode, 0, 1, 2),
    fchmodat2=_Signature(_change_mode, 0, 1, 2, flags_index=3),
    chown=_Signature(_change_owner, None, 0, 1),
    lchown=_Signature(_change_owner, None, 0, 1, follows_symlinks=False),
    fchown=_Signature(_change_owner, 0, None, 1),
    fchownat=_Signature(_change_owner, 0, 1, 2, flags_index=4),
    utimensat=_Signature(_change_times, 0, 1, 2, flags_index=3),
    setxattr=_Signature(_set_attribute, None, 0, 1),
    lsetxattr=_Signature(_set_attribute, None, 0, 1, follows_symlinks=False),
    fsetxattr=_Signature(_set_attribute, 0, None, 1),
    removexattr=_Signature(_remove_attribute, None, 0, 1),
    lremovexattr=_Signature(_remove_attribute, None, 0, 1, follows_symlinks=False),
    fremovexattr=_Signature(_remove_attribute, 0, None, 1),
)


def change_metadata(call: SeccompNotification, workspace: Workspace) -> None:
    """Run `call`, one of `METADATA_CALLS`. Raise OSError with the error number that the soul must get."""
    signature = METADATA_CALLS[call.syscall_name]
    descriptor = _open_target(call, signature)
    try:
        target = Path(f"/proc/self/fd/{descriptor}")
        sandbox_path = str(target.readlink())
        if not (workspace.is_mounted_path(sandbox_path) or sandbox_path.startswith(_ANONYMOUS_FILE_PREFIXES)):
            raise RefusedCallError(errno.EPERM, "changes a file outside the soul's own directories")
        signature.operation(call, target, signature.operand_index)
    finally:
        os.close(descriptor)
    call.return_value()


def _open_target(call: SeccompNotification, signature: _Signature) -> int:
    """Return an O_PATH descriptor of the file that `call` names."""
    path_index = signature.path_index
    is_futimens = call.syscall_name == "utimensat" and not call.arguments[1]
    if path_index is None or is_futimens:
        return call.open_descriptor(call.get_int_argument(0))

    flags = _read_at_flags(call, signature)
    if not call.read_string(path_index) and not flags & _AT_EMPTY_PATH:
        raise OSError(errno.ENOENT, "")
    path = call.resolve_path_argument(signature.descriptor_index, path_index)
    if match := _OWN_DESCRIPTOR_PATH.fullmatch(path):  # glibc's lchmod uses such a path
        return call.open_descriptor(int(match[1]))
    follows_symlinks = signature.follows_symlinks and not flags & _AT_SYMLINK_NOFOLLOW
    open_flags = os.O_PATH if follows_symlinks else os.O_PATH | os.O_NOFOLLOW
    return open_in_root(f"/proc/{call.thread_id}/root", path, open_flags)


def _read_at_flags(call: SeccompNotification, signature: _Signature) -> int:
    """Return the AT_* flags of `call`. Raise EINVAL if it has an unsupported flag."""
    if signature.flags_index is None:
        return 0
    flags = call.get_int_argument(signature.flags_index)
    if flags & ~(_AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH):
        raise OSError(errno.EINVAL, "")
    return flags
