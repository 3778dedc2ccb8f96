"""Reuse workspaces and their supervisors, since setting up a sandbox takes longer than most boots.

Invariants:
- A workspace is reused only if its initial entries and mount points still have their inodes and modes. Every other
  entry is deleted first.
- A supervisor is reused only if it is its workspace's latest, has the same readable paths, and was released clean.
"""

import os
import shutil
import stat
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from verify.base.run_resources import RunResources
from verify.sandbox.interface import SandboxBackend, Workspace
from verify.sandbox.supervisor import Supervisor

type _Layout = dict[str, tuple[int, int] | None]  # the inode and mode of each path, or None if it is missing


class _PoolEntry:
    def __init__(self, workspace: Workspace, reuse_key: tuple[str, ...]) -> None:
        self.reuse_key = reuse_key
        self.initial_layout = _read_layout([str(workspace.directory), *map(str, workspace.directory.rglob("*"))])
        self.mount_point_layout: _Layout = {}  # of `latest_supervisor`
        self.latest_supervisor: Supervisor | None = None
        self.idle_supervisor: Supervisor | None = None

    @property
    def expected_layout(self) -> _Layout:
        return self.initial_layout | self.mount_point_layout

    def is_layout_intact(self) -> bool:
        expected_layout = self.expected_layout
        return _read_layout(expected_layout) == expected_layout


class WorkspacePool:
    def __init__(self, backend: SandboxBackend, run_resources: RunResources, launcher_path: Path) -> None:
        self._backend = backend
        self._run_resources = run_resources
        self._launcher_path = launcher_path
        self._entries: dict[Path, _PoolEntry] = {}  # by workspace directory
        self._free_workspaces: dict[tuple[str, ...], list[Workspace]] = defaultdict(list)  # by reuse key
        self._lock = threading.Lock()
        run_resources.add_close_callback(self._close_idle_supervisors)

    def acquire_workspace(self, external_directories: Sequence[str], purpose: str) -> Workspace:
        """Return an empty workspace. One that had the same `purpose` is likely to have a matching supervisor."""
        reuse_key = (purpose, *external_directories)
        with suppress(IndexError):
            return self._free_workspaces[reuse_key].pop()
        workspace = self._backend.create_workspace(self._run_resources.create_directory("boot"), external_directories)
        self._entries[workspace.directory] = _PoolEntry(workspace, reuse_key)
        return workspace

    def release_workspace(self, workspace: Workspace) -> None:
        entry = self._entries[workspace.directory]
        with suppress(OSError):
            if entry.is_layout_intact():
                _clear_directory(str(workspace.directory), entry.expected_layout)
                self._free_workspaces[entry.reuse_key].append(workspace)
                return
        self._replace_idle_supervisor(self._entries.pop(workspace.directory), None)
        shutil.rmtree(workspace.directory, ignore_errors=True)

    def acquire_supervisor(self, workspace: Workspace, readable_paths: tuple[Path, ...]) -> Supervisor:
        entry = self._entries[workspace.directory]
        with self._lock:
            candidate = entry.idle_supervisor
            if (
                candidate
                and candidate.is_reusable
                and candidate.readable_paths == readable_paths
                and entry.is_layout_intact()
            ):
                entry.idle_supervisor = None
                return candidate
        self._replace_idle_supervisor(entry, None)
        supervisor = Supervisor(self._backend, self._run_resources, self._launcher_path, workspace, readable_paths)
        entry.latest_supervisor = supervisor
        entry.mount_point_layout = _read_layout(_list_mount_point_paths(workspace, readable_paths))
        return supervisor

    def release_supervisor(self, workspace: Workspace, supervisor: Supervisor, is_clean: bool) -> None:
        entry = self._entries.get(workspace.directory)
        if entry and is_clean and supervisor is entry.latest_supervisor and supervisor.is_reusable:
            self._replace_idle_supervisor(entry, supervisor)
        else:
            supervisor.close()

    def _replace_idle_supervisor(self, entry: _PoolEntry, supervisor: Supervisor | None) -> None:
        with self._lock:
            previous_supervisor = entry.idle_supervisor
            entry.idle_supervisor = supervisor
        if previous_supervisor:
            previous_supervisor.close()

    def _close_idle_supervisors(self) -> None:
        for entry in list(self._entries.values()):
            self._replace_idle_supervisor(entry, None)


def _list_mount_point_paths(workspace: Workspace, readable_paths: Iterable[Path]) -> list[str]:
    """Return the host paths inside `workspace` of the mount points for `readable_paths`, and of their ancestors."""
    host_paths: set[str] = set()
    for sandbox_path in filter(workspace.is_mounted_path, map(str, readable_paths)):
        mount_point = workspace.get_host_path(sandbox_path)
        host_paths.update(map(str, (mount_point, *mount_point.parents)))
    return [path for path in host_paths if path.startswith(f"{workspace.directory}/")]


def _read_layout(paths: Iterable[str]) -> _Layout:
    layout: _Layout = dict.fromkeys(paths)
    for path in layout:
        with suppress(OSError):
            status = os.lstat(path)
            layout[path] = (status.st_ino, status.st_mode)
    return layout


def _clear_directory(directory: str, preserved_layout: _Layout) -> None:
    """Delete everything under `directory` that is not in `preserved_layout`."""
    for entry in list(os.scandir(directory)):
        if inode_and_mode := preserved_layout.get(entry.path):
            _, mode = inode_and_mode
            if stat.S_ISDIR(mode):
                _clear_directory(entry.path, preserved_layout)
        elif entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        else:
            os.unlink(entry)  # noqa: PTH108
