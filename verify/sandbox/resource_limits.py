"""Check a running program against the contract's limits, and the host against the program's requirements."""

import time
from pathlib import Path

from verify.base.host_resources import MIB
from verify.base.run_resources import RunResources
from verify.contract.model import LimitsTable
from verify.sandbox import procfs

LIMIT_POLL_INTERVAL_SECONDS = 0.1
_POLLS_PER_FULL_SCAN = 5  # a full scan walks the workspace, which is too slow for every poll


class ResourceLimitMonitor:
    def __init__(self, limits: LimitsTable, run_resources: RunResources, workspace_directory: Path) -> None:
        self._limits = limits
        self._run_resources = run_resources
        self._workspace_directory = workspace_directory
        self.host_monitor = run_resources.host_monitor.copy_with_new_baseline()
        self._initial_free_bytes = procfs.get_free_disk_bytes(run_resources.directory)
        self._poll_count = 0
        self._next_poll_time = time.monotonic() + LIMIT_POLL_INTERVAL_SECONDS

    def poll_exceeded_limit(self, supervisor_pid: int, pid: int, output_bytes: int) -> str | None:
        """Return the key in [limits] that the program exceeds. Return None if there is none, or no poll is due.

        Disk usage is measured on each full scan, and on every poll while the disk is filling.
        """
        if time.monotonic() < self._next_poll_time:
            return None
        self._poll_count += 1
        is_full_scan = self._poll_count % _POLLS_PER_FULL_SCAN == 0
        scanned_directory = self._workspace_directory if self._is_disk_filling() or is_full_scan else None
        exceeded_limit: str | None
        if output_bytes > self._limits.output_mb * MIB:
            exceeded_limit = "output_mb"
        else:
            exceeded_limit = procfs.find_exceeded_limit(supervisor_pid, scanned_directory, self._limits)
        if is_full_scan and not exceeded_limit:
            self.require_host_resources(pid, has_failed=False)
        self._next_poll_time = time.monotonic() + LIMIT_POLL_INTERVAL_SECONDS
        return exceeded_limit

    def require_host_resources(self, pid: int, has_failed: bool) -> None:
        """Raise an error if the host lacks a resource that the program `pid` may have needed."""
        limits_if_failed = self._limits if has_failed else None
        # Most hosts meet the upper bound for any workspace, so the workspace need not be scanned.
        if not self.host_monitor.find_shortage(procfs.estimate_resource_requirements(pid, None, limits_if_failed)):
            return
        requirements = procfs.estimate_resource_requirements(pid, self._workspace_directory, limits_if_failed)
        if resource_error := self.host_monitor.find_shortage(requirements):
            raise resource_error

    def _is_disk_filling(self) -> bool:
        """Return whether free disk space has fallen by more than half of the disk limit since the start."""
        consumed_bytes = self._initial_free_bytes - procfs.get_free_disk_bytes(self._run_resources.directory)
        return consumed_bytes > self._limits.disk_mb * MIB // 2
