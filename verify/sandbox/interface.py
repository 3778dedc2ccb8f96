"""The interface of a sandbox backend. All backends share the launcher, the network and the resource limits."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from verify.datamodel.network import SandboxDenial
from verify.sandbox.file_calls import FileCall, is_path_under

# The paths that a dynamically linked program, a shell and `curl` need. They include no configuration, home directory
# or source tree.
SYSTEM_PATHS = tuple(
    Path(path)
    for path in (
        *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/local/bin", "/usr/local/lib"),
        *("/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"),
        *("/usr/share/zoneinfo", "/usr/share/ca-certificates", "/etc/ssl/certs"),
    )
)
TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
# Listed among the readable paths, this requests a private devpts mount from a backend that supports one.
DEVPTS_PATH = Path("/dev/pts")
NOEXEC_REMEDY = "Set TMPDIR to a directory that programs can be run from."
SECCOMP_REMEDY = (
    "The gate needs Linux 5.9 or later, no other seccomp supervisor above it (as under gVisor or in another gate), and "
    "permission to read its own children's memory (kernel.yama.ptrace_scope of 0 or 1)."
)
_HOST_PATH_CACHE_SIZE = 64


class Workspace(Struct, frozen=True, dict=True):
    """The files that a sandbox may change. Several sandboxes may share one, sequentially or concurrently."""

    directory: Path
    home_path: str  # as seen in the sandbox
    tmp_path: str
    mounts: dict[str, Path]  # maps a path in the sandbox to its host path under `directory`
    persistent_paths: tuple[str, ...]  # the home, and the absolute directories that the contract names

    @cached_property
    def get_host_path(self) -> Callable[[str], Path]:
        """A cached function that maps a path in the sandbox to its host path, by the longest matching mount point."""

        @lru_cache(_HOST_PATH_CACHE_SIZE)
        def resolve_host_path(sandbox_path: str) -> Path:
            terminated_path = f"{Path(sandbox_path)}/"
            matching_mounts = (path for path in self.mounts if terminated_path.startswith(path.rstrip("/") + "/"))
            mount_point = max(matching_mounts, key=len)
            return self.mounts[mount_point] / terminated_path[len(mount_point) :].lstrip("/")

        return resolve_host_path

    def is_mounted_path(self, sandbox_path: str) -> bool:
        return any(is_path_under(sandbox_path, mount) for mount in self.mounts)

    @contextmanager
    def open_path_handle(self, file: Path) -> Iterator[str | None]:
        """Yield a path to `file` that no symbolic link can redirect, or None if it resolves outside the workspace."""
        descriptor = os.open(file, os.O_PATH)
        try:
            path = f"/proc/self/fd/{descriptor}"
            yield path if is_path_under(os.readlink(path), str(self.directory)) else None  # noqa: PTH115
        finally:
            os.close(descriptor)


class SandboxLaunchConfig(Struct, frozen=True):
    command_prefix: tuple[str, ...]  # the command, up to the launcher's `soul` or `tool` argument
    path_redirects: dict[str, str] = {}  # the target of each redirected directory: see redirect.c


class SandboxBackend(Protocol):
    name: str
    has_ipc_namespace: bool

    @property
    def confines_truncation(self) -> bool:
        """Whether the kernel denies truncating a file outside the workspace."""

    @property
    def isolation_gaps(self) -> tuple[str, ...]: ...

    def create_workspace(self, directory: Path, external_directories: Sequence[str]) -> Workspace:
        """Create the home, the temporary directories and a private mount for each of `external_directories`."""

    def build_launch_config(
        self, launcher_path: Path, workspace: Workspace, readable_paths: Sequence[Path]
    ) -> SandboxLaunchConfig: ...

    def build_tool_launch_config(
        self, launcher_path: Path, writable_directory: Path, hidden_path: Path | None
    ) -> SandboxLaunchConfig: ...

    def find_denial(self, call: FileCall, workspace: Workspace) -> SandboxDenial | None:
        """Return the reason why this backend will deny `call`, if the call would succeed outside a sandbox."""

    def suggest_remedy(self, stderr_text: str) -> str:
        """Return the remedy for a start failure that printed `stderr_text`."""


class NetworkOwner(Protocol):
    """The operations that the network broker needs from its sandboxed process."""

    denials: set[SandboxDenial]
    is_signalled: bool

    def create_socket(self, family: int) -> socket.socket: ...
    def has_open_socket(self, inode: int) -> bool: ...
    def register_reader(self, source: socket.socket, on_ready: Callable[[], bool]) -> None: ...
    def set_write_interest(self, source: socket.socket, is_enabled: bool) -> None: ...
