"""The Landlock backend, for hosts that deny user namespaces. The launcher applies the path rules built here."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from verify.base.errors import SandboxError
from verify.datamodel.network import SandboxDenial
from verify.sandbox.file_calls import FileCall, is_path_under
from verify.sandbox.interface import DEVPTS_PATH, SYSTEM_PATHS, TEMPORARY_DIRECTORIES, SandboxLaunchConfig, Workspace

_SYS_LANDLOCK_CREATE_RULESET = 444  # the system call number of landlock_create_ruleset
_VERSION_QUERY_FLAG = 1  # LANDLOCK_CREATE_RULESET_VERSION
# The ABI version that introduced each feature.
_MIN_ABI_FOR_REFER = 2
_MIN_ABI_FOR_TRUNCATE = 3
_MIN_ABI_FOR_SCOPES = 6
# The access letters of `get_access_rights` in launcher.c.
_ACCESS_LIST = "l"
_ACCESS_READ_FILES = "f"
_ACCESS_READ = "r"
_ACCESS_DEVICE = "d"
_ACCESS_WRITE = "w"
_DEVICE_RULES = tuple(f"{_ACCESS_DEVICE}/dev/{name}" for name in ("null", "zero", "random", "urandom"))
_LANDLOCK_REMEDY = (
    "Landlock needs Linux 5.13 or later with landlock in its `lsm=` list, and for a container, Docker 23 or later."
)
_REPARENTING_DENIAL = SandboxDenial(
    "The soul moved or linked a file between directories, which this kernel's Landlock (ABI 1) always denies.",
    "Use --sandbox bubblewrap, or Linux 5.19 or later.",
)


class LandlockBackend:
    name = "landlock"
    has_ipc_namespace = False

    def __init__(self) -> None:
        arguments = map(ctypes.c_long, (_SYS_LANDLOCK_CREATE_RULESET, 0, 0, _VERSION_QUERY_FLAG))
        self.abi_version: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
        if self.abi_version < 0:
            raise SandboxError(f"Landlock is not available: {os.strerror(ctypes.get_errno())}", _LANDLOCK_REMEDY)

    @property
    def confines_truncation(self) -> bool:
        return self.abi_version >= _MIN_ABI_FOR_TRUNCATE

    @property
    def isolation_gaps(self) -> tuple[str, ...]:
        gaps = [
            "the soul can learn whether a host path exists, and its size and owner",
            "while a boot lasts, other local programs can connect to the soul's port on 127.0.0.1",
        ]
        if self.abi_version < _MIN_ABI_FOR_SCOPES:
            gaps.append("the soul can signal this user's other processes")
        return tuple(gaps)

    def create_workspace(self, directory: Path, external_directories: Sequence[str]) -> Workspace:
        if external_directories:
            raise SandboxError(
                f"the landlock sandbox cannot give the soul a private {external_directories[0]}",
                "Use --sandbox bubblewrap, or keep [store] path and [boot.files] under {home}.",
            )
        home_path = f"{directory}/home/soul"
        for path in (
            home_path,
            *(f"{directory}{temporary_directory}" for temporary_directory in TEMPORARY_DIRECTORIES),
        ):
            Path(path).mkdir(parents=True, exist_ok=True)
        for entry in _find_temporary_entries([directory]):  # `mkdir -p` enters the home one directory at a time
            Path(f"{directory}{entry}").symlink_to(entry)
        return Workspace(directory, home_path, f"{directory}/tmp", {str(directory): directory}, (home_path,))

    def build_launch_config(
        self, launcher_path: Path, workspace: Workspace, readable_paths: Sequence[Path]
    ) -> SandboxLaunchConfig:
        rules = [
            f"{_ACCESS_READ}{path}" for path in (*SYSTEM_PATHS, *readable_paths, "/proc/self") if path != DEVPTS_PATH
        ]
        redirects = {entry: entry for entry in _find_temporary_entries([workspace.directory, *readable_paths])}
        redirects |= {
            temporary_directory: f"{workspace.directory}{temporary_directory}"
            for temporary_directory in TEMPORARY_DIRECTORIES
        }
        return SandboxLaunchConfig(self._build_command_prefix(launcher_path, rules, workspace.directory), redirects)

    def build_tool_launch_config(
        self, launcher_path: Path, writable_directory: Path, hidden_path: Path | None
    ) -> SandboxLaunchConfig:
        rules = [f"{_ACCESS_READ_FILES}{path}" for path in _iter_visible_paths("/", ["/dev", str(hidden_path or "")])]
        return SandboxLaunchConfig(
            self._build_command_prefix(launcher_path, [*rules, f"{_ACCESS_LIST}/"], writable_directory)
        )

    def find_denial(self, call: FileCall, workspace: Workspace) -> SandboxDenial | None:
        workspace_path = str(workspace.directory)
        if not is_path_under(call.path, workspace_path):
            return _find_temporary_directory_denial(call, workspace_path)
        changes_directory = (
            is_path_under(call.new_path, workspace_path) and Path(call.path).parent != Path(call.new_path).parent
        )
        if changes_directory and self.abi_version < _MIN_ABI_FOR_REFER:
            return _REPARENTING_DENIAL
        return None

    def suggest_remedy(self, stderr_text: str) -> str:
        return _LANDLOCK_REMEDY

    def _build_command_prefix(self, launcher_path: Path, rules: list[str], writable_directory: Path) -> tuple[str, ...]:
        return (
            str(launcher_path),
            str(self.abi_version),
            *rules,
            *_DEVICE_RULES,
            f"{_ACCESS_WRITE}{writable_directory}",
        )


def _find_temporary_directory_denial(call: FileCall, workspace_path: str) -> SandboxDenial | None:
    """Return a denial if `call` bypassed redirect.c, and would have succeeded in the private temporary directory."""
    temporary_directory = next(
        (directory for directory in TEMPORARY_DIRECTORIES if is_path_under(call.path, directory)), None
    )
    if not temporary_directory or call.path == temporary_directory or is_path_under(workspace_path, call.path):
        return None
    private_path = Path(workspace_path + call.path)
    # The workspace links to the run's own directory on the host, whose programs the soul may read.
    is_in_workspace = private_path.resolve().is_relative_to(Path(workspace_path).resolve())
    is_private_file = is_in_workspace and private_path.is_file(follow_symlinks=False)
    if not (call.is_creating or is_private_file):
        return None
    return SandboxDenial(
        f"The soul called `{call.name}` on a file in the host's {temporary_directory}. "
        "Landlock can give it a private one only through the C library's usual functions, and this call "
        "bypassed them.",
        "Use --sandbox bubblewrap, or have the soul honour TMPDIR.",
    )


def _find_temporary_entries(paths: Iterable[Path]) -> set[str]:
    """Return the direct children of the host's temporary directories that contain one of `paths`."""
    entries: set[str] = set()
    for path in paths:
        entries.update(str(entry) for entry in (path, *path.parents) if str(entry.parent) in TEMPORARY_DIRECTORIES)
    return entries


def _iter_visible_paths(directory: str, hidden_paths: list[str]) -> Iterator[str]:
    """Yield paths that cover everything under `directory` except `hidden_paths`.

    Landlock has only allow rules, so a path is hidden by allowing its siblings and those of its ancestors.
    """
    if not os.access(directory, os.R_OK):
        return
    for entry in list(os.scandir(directory)):
        if entry.is_symlink() or entry.path in hidden_paths:
            continue
        if any(is_path_under(path, entry.path) for path in hidden_paths):
            yield from _iter_visible_paths(entry.path, hidden_paths)
        else:
            yield entry.path
