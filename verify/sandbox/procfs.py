"""Read the state and the resource usage of a sandbox's processes from /proc."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from verify.base.host_resources import MIB, MIN_RUNNING_RESOURCES, ResourceRequirements
from verify.contract.model import LimitsTable

PROC_READ_BYTES = 4096  # /proc returns at most one page per read
_PEAK_ADDRESS_SPACE = re.compile(rb"VmPeak:\s*(\d+)")  # in KiB
_STAT_BLOCK_BYTES = 512  # the unit of st_blocks
_MIN_FILE_BYTES = 4096  # an empty file counts as one block, so that the disk limit also bounds the file count
# Headroom on the host. With less, a soul's failure may be due to the host.
_MAX_DISK_HEADROOM_BYTES = 512 * MIB
_ADDRESS_SPACE_HEADROOM_BYTES = 64 * MIB
_DESCRIPTOR_HEADROOM = 256


def read_proc_file(path: str) -> bytes:
    """Return the contents of `path`, or no bytes if its process has exited. pathlib is too slow for this hot path."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = os.read(descriptor, PROC_READ_BYTES)
        while len(data) > PROC_READ_BYTES // 2 and (chunk := os.read(descriptor, PROC_READ_BYTES)):
            data += chunk
        return data
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def list_proc_directory(directory: str) -> list[str]:
    try:
        return os.listdir(directory)  # noqa: PTH208
    except OSError:
        return []


def iter_process_tree(root_pid: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the process id and the thread directories of `root_pid` and of each of its descendants."""
    pending_pids = [root_pid]
    while pending_pids:
        pid = pending_pids.pop()
        thread_directories = [f"/proc/{pid}/task/{name}" for name in list_proc_directory(f"/proc/{pid}/task")]
        yield pid, thread_directories
        for directory in thread_directories:
            pending_pids += map(int, read_proc_file(f"{directory}/children").split())


def has_open_socket(root_pid: int, inode: int) -> bool:
    """Return whether a process in the tree of `root_pid` has the socket `inode` open."""
    for path in _list_descriptor_paths(pid for pid, _ in iter_process_tree(root_pid)):
        with suppress(OSError):
            if Path(path).readlink().name == f"socket:[{inode}]":
                return True
    return False


def _list_descriptor_paths(pids: Iterable[int]) -> list[str]:
    paths: list[str] = []
    for pid in pids:
        paths += [f"/proc/{pid}/fd/{name}" for name in list_proc_directory(f"/proc/{pid}/fd")]
    return paths


def find_exceeded_limit(root_pid: int, workspace_directory: Path | None, limits: LimitsTable) -> str | None:
    """Return the key in [limits] that the process tree of `root_pid` exceeds, or None.

    Resident memory is polled, since an rlimit would kill ASan. Disk usage is skipped if `workspace_directory` is None.
    """
    pids = [pid for pid, _ in iter_process_tree(root_pid)]
    if len(pids) > limits.processes:
        return "processes"
    if sum(map(_count_resident_pages, pids)) * os.sysconf("SC_PAGE_SIZE") > limits.memory_mb * MIB:
        return "memory_mb"
    if workspace_directory and _measure_disk_usage(workspace_directory, pids) > limits.disk_mb * MIB:
        return "disk_mb"
    return None


def _count_resident_pages(pid: int) -> int:
    fields = read_proc_file(f"/proc/{pid}/statm").split()
    return int(fields[1]) if fields else 0


def _measure_disk_usage(workspace_directory: Path, pids: Iterable[int]) -> int:
    """Return the bytes allocated to the files in `workspace_directory`, and to unlinked files that `pids` have open."""
    sizes_by_inode = {}
    for path in [*_iter_directory_tree(str(workspace_directory)), *_list_descriptor_paths(pids)]:
        is_descriptor = path.startswith("/proc/")
        with suppress(OSError):
            status = os.stat(path, follow_symlinks=is_descriptor)  # noqa: PTH116
            if not is_descriptor or status.st_nlink == 0:
                allocated_bytes = status.st_blocks * _STAT_BLOCK_BYTES
                sizes_by_inode[status.st_dev, status.st_ino] = max(allocated_bytes, _MIN_FILE_BYTES)
    return sum(sizes_by_inode.values())


def get_free_disk_bytes(directory: Path) -> int:
    filesystem_status = os.statvfs(directory)
    return filesystem_status.f_bavail * filesystem_status.f_frsize


def _iter_directory_tree(root_directory: str) -> Iterator[str]:
    pending_directories = [root_directory]
    while pending_directories:
        with suppress(OSError):
            for entry in list(os.scandir(pending_directories.pop())):
                if entry.is_dir(follow_symlinks=False):
                    pending_directories.append(entry.path)
                yield entry.path


def _measure_largest_file(directory: Path) -> int:
    """Return the size in bytes of the largest file under `directory`, without its holes."""
    largest_size = 0
    for path in _iter_directory_tree(str(directory)):
        with suppress(OSError):
            status = os.lstat(path)
            largest_size = max(largest_size, min(status.st_size, status.st_blocks * _STAT_BLOCK_BYTES))
    return largest_size


def estimate_resource_requirements(
    pid: int, workspace_directory: Path | None, limits_if_failed: LimitsTable | None
) -> ResourceRequirements:
    """Return the resources that the host must have free for the behaviour of `pid` to be attributed to the soul.

    A save that filled the disk may have deleted its file since, so there must be space for more. A soul that failed
    may have needed everything that `limits_if_failed` allows. If `workspace_directory` is None, return the upper bound
    for any workspace.
    """
    largest_file_bytes = _measure_largest_file(workspace_directory) if workspace_directory else sys.maxsize
    disk_bytes = MIN_RUNNING_RESOURCES.disk_bytes + min(2 * largest_file_bytes, _MAX_DISK_HEADROOM_BYTES)
    if limits_if_failed:
        disk_limit_bytes = limits_if_failed.disk_mb * MIB
        return ResourceRequirements(
            max(disk_bytes, min(disk_limit_bytes, _MAX_DISK_HEADROOM_BYTES)),
            disk_limit_bytes,
            _DESCRIPTOR_HEADROOM,
            limits_if_failed.processes,
            limits_if_failed.memory_mb * MIB,
        )
    peak_match = _PEAK_ADDRESS_SPACE.search(read_proc_file(f"/proc/{pid}/status"))
    address_space_bytes = int(peak_match[1]) * 1024 + _ADDRESS_SPACE_HEADROOM_BYTES if peak_match else 0
    return ResourceRequirements(disk_bytes, largest_file_bytes, address_space_bytes=address_space_bytes)
