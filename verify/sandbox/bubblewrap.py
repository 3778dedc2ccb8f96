"""The bubblewrap backend: private network, PID and mount namespaces."""

import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from verify.base.errors import SandboxError
from verify.sandbox.file_calls import FileCall
from verify.sandbox.interface import DEVPTS_PATH, SYSTEM_PATHS, TEMPORARY_DIRECTORIES, SandboxLaunchConfig, Workspace

_HOME_PATH = "/home/soul"
_TMP_PATH = "/tmp"
_NO_LANDLOCK = "0"  # the launcher's LANDLOCK_ABI argument
# Lets the supervisor choose process ids. It is given by number, since an older libcap lacks the name.
_CAP_CHECKPOINT_RESTORE = "40"
_DEVICE_PATHS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_STANDARD_STREAM_PATHS = ("/dev/stdin", "/dev/stdout", "/dev/stderr")
_APPARMOR_SYSCTL_PATH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


class BubblewrapBackend:
    name = "bubblewrap"
    isolation_gaps = ()
    has_ipc_namespace = True
    confines_truncation = True

    def __init__(self) -> None:
        bwrap_path = shutil.which("bwrap")
        if not bwrap_path:
            raise SandboxError("bwrap is not installed", "Install it: apt-get install bubblewrap")
        self._base_command = (bwrap_path, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session")
        is_setuid = Path(bwrap_path).stat().st_mode & stat.S_ISUID  # a setuid bwrap grants no capability
        self._supervisor_options = () if is_setuid else ("--cap-add", _CAP_CHECKPOINT_RESTORE)

    def create_workspace(self, directory: Path, external_directories: Sequence[str]) -> Workspace:
        sandbox_paths = sorted({_HOME_PATH, *TEMPORARY_DIRECTORIES, *external_directories})
        mounts = {path: directory / path.lstrip("/") for path in sandbox_paths}
        for host_path in mounts.values():
            host_path.mkdir(parents=True, exist_ok=True)
        return Workspace(directory, _HOME_PATH, _TMP_PATH, mounts, (_HOME_PATH, *external_directories))

    def build_launch_config(
        self, launcher_path: Path, workspace: Workspace, readable_paths: Sequence[Path]
    ) -> SandboxLaunchConfig:
        command = [*self._base_command, *self._supervisor_options]
        command += ["--as-pid-1", "--hostname", "soul", "--proc", "/proc"]
        command += _build_device_options(needs_devpts=DEVPTS_PATH in readable_paths)
        for sandbox_path, host_path in workspace.mounts.items():
            command += ["--bind", str(host_path), sandbox_path]
        for path in SYSTEM_PATHS:
            if path.is_symlink():
                command += ["--symlink", str(path.readlink()), str(path)]
            else:
                command += ["--ro-bind-try", str(path), str(path)]
        for path in readable_paths:
            if path != DEVPTS_PATH:
                _require_no_symlink(path, workspace)
                command += ["--ro-bind", str(path), str(path)]
        # These are read-only so that the soul can write only to the workspace, whose disk usage is measured.
        for mount_point in ("/", "/dev", "/proc"):
            command += ["--remount-ro", mount_point]
        return SandboxLaunchConfig((*command, "--chdir", workspace.home_path, "--", str(launcher_path), _NO_LANDLOCK))

    def build_tool_launch_config(
        self, launcher_path: Path, writable_directory: Path, hidden_path: Path | None
    ) -> SandboxLaunchConfig:
        command = [*self._base_command, "--die-with-parent", "--ro-bind", "/", "/"]
        if hidden_path:
            command += ["--ro-bind", "/dev/null", str(hidden_path)]
        command += ["--proc", "/proc", "--dev", "/dev", "--bind", str(writable_directory), str(writable_directory)]
        return SandboxLaunchConfig((*command, "--", str(launcher_path), _NO_LANDLOCK))

    def find_denial(self, call: FileCall, workspace: Workspace) -> None:
        return None

    def suggest_remedy(self, stderr_text: str) -> str:
        if "proc" in stderr_text and "mount" in stderr_text:
            return (
                "The container masks parts of /proc, so a new one cannot be mounted. Use --sandbox landlock, "
                "or start the container with --security-opt systempaths=unconfined."
            )
        if _APPARMOR_SYSCTL_PATH.exists() and _APPARMOR_SYSCTL_PATH.read_text().strip() == "1":
            return (
                "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Use --sandbox landlock, or allow them: "
                "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
            )
        return (
            "User namespaces are denied here, as they are under Docker's default seccomp profile. Use --sandbox "
            "landlock, or allow them: on a host, sudo sysctl user.max_user_namespaces=16384; for a container, "
            "--security-opt seccomp=unconfined --security-opt apparmor=unconfined."
        )


def _build_device_options(*, needs_devpts: bool) -> list[str]:
    """Return the bwrap options that populate /dev.

    `--dev` is used only if `needs_devpts`: for a user other than root it nests a second user namespace, in which the
    supervisor cannot choose process ids.
    """
    if needs_devpts:
        return ["--dev", "/dev"]
    options = ["--tmpfs", "/dev", "--symlink", "/proc/self/fd", "/dev/fd"]
    for device_path in _DEVICE_PATHS:
        options += ["--dev-bind", device_path, device_path]
    for descriptor, stream_path in enumerate(_STANDARD_STREAM_PATHS):
        options += ["--symlink", f"fd/{descriptor}", stream_path]
    return options


def _require_no_symlink(mount_point: Path, workspace: Workspace) -> None:
    """Raise SandboxError if `mount_point` is in `workspace` and its host path contains a symbolic link.

    bwrap creates mount points while it can still access the host, and would follow a link left by an earlier boot.
    """
    if not workspace.is_mounted_path(str(mount_point)):
        return
    host_path = workspace.get_host_path(str(mount_point))
    if os.path.realpath(host_path) != str(host_path):
        raise SandboxError(
            f"an earlier boot created a symbolic link in the path {mount_point}",
            "Stop the soul from writing to the gate's own directory.",
        )
