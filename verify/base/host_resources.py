"""Detecting resource shortages on the host. A failure that one causes is not attributed to the soul or its source."""

import errno
import os
import re
from contextlib import suppress
from copy import copy
from enum import Enum, auto
from pathlib import Path
lazy import resource

from msgspec import Struct

from verify.base.errors import HostResourceError, InputError

_KIB = 1 << 10
MIB = 1 << 20
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_DEFAULT_DESCRIPTOR_LIMIT = 1024
_MIN_FREE_INODE_COUNT = 64
_THREAD_ADDRESS_SPACE_BYTES = 136 * MIB  # its stack, and the mapping from which malloc creates its arena
_GROUP_AND_OTHER_BITS = 0o077
_QUOTED_SOURCE_PATTERN = re.compile(r"\s*\d*\s+\|")  # a source line in a compiler's diagnostic


class _Resource(Enum):
    DISK_SPACE = auto()
    FILE_SIZE = auto()
    DESCRIPTORS = auto()
    PROCESSES = auto()
    MEMORY = auto()


class _Symptoms(Struct, frozen=True):
    """How a shortage is reported: by an errno, or by a message at the end of a line from Python or a tool."""

    error_numbers: tuple[int, ...]
    message_patterns: tuple[str, ...] = ()  # in addition to the strerror text of each errno

    def match_error(self, error_numbers: set[int | None], lines: list[str]) -> bool:
        if error_numbers.intersection(self.error_numbers):
            return True
        alternatives = "|".join((*self.message_patterns, *map(os.strerror, self.error_numbers)))
        pattern = re.compile(rf"(^|: '?)({alternatives})'?$")
        return any(map(pattern.search, lines))


_SYMPTOMS = frozendict(
    {
        _Resource.DISK_SPACE: _Symptoms((errno.ENOSPC, errno.EDQUOT)),
        _Resource.FILE_SIZE: _Symptoms((errno.EFBIG,), ("File size limit exceeded.*",)),
        _Resource.DESCRIPTORS: _Symptoms((errno.EMFILE, errno.ENFILE)),
        _Resource.PROCESSES: _Symptoms((errno.EAGAIN,), ("can't start new thread", "Cannot fork")),
        _Resource.MEMORY: _Symptoms(
            (errno.ENOMEM,),
            ("out of memory( allocating .*)?", "memory exhausted", "failed to map segment from shared object"),
        ),
    }
)
_REMEDIES = frozendict(
    {
        _Resource.DISK_SPACE: "Free some space there, or set TMPDIR to a directory that has more.",
        _Resource.FILE_SIZE: "Remove the limit: ulimit -f unlimited",
        _Resource.DESCRIPTORS: f"Raise the limit: ulimit -n {_DEFAULT_DESCRIPTOR_LIMIT}",
        _Resource.PROCESSES: "Raise `ulimit -u` or the container's --pids-limit, or stop some of this user's programs.",
        _Resource.MEMORY: "Give the job more memory, and remove any `ulimit -v` or `ulimit -d`.",
    }
)


class ResourceRequirements(Struct, frozen=True):
    """The resources that must be available. The defaults are the minimum for a run to continue."""

    disk_bytes: int = 4 * MIB
    file_size_bytes: int = 0
    descriptor_count: int = 16
    process_count: int = 12
    address_space_bytes: int = 0


MIN_RUNNING_RESOURCES = ResourceRequirements()
# Python waits indefinitely for a thread that ran out of memory while starting, so that is ruled out at startup.
MIN_STARTUP_RESOURCES = ResourceRequirements(
    disk_bytes=16 * MIB, descriptor_count=96, process_count=32, address_space_bytes=512 * MIB
)


def normalize_process_limits() -> None:
    """Clear the owner's bits of the umask, and raise a soft descriptor limit that is below the default."""
    previous_umask = os.umask(_GROUP_AND_OTHER_BITS)
    os.umask(previous_umask & _GROUP_AND_OTHER_BITS)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, _DEFAULT_DESCRIPTOR_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


class _KernelCounters(Struct, frozen=True):
    oom_kill_count: int
    denied_fork_count: int


class HostResourceMonitor:
    """Detects the shortages since its creation. `directory` is on the file system that holds the run's files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._oom_counter_file = _find_cgroup_file("memory", "memory.events", "memory.oom_control") or Path(
            "/proc/vmstat"
        )
        self._denied_fork_counter_file = _find_cgroup_file("pids", "pids.events")
        self._baseline = self._read_counters()

    def copy_with_new_baseline(self) -> HostResourceMonitor:
        monitor = copy(self)
        monitor._baseline = self._read_counters()
        return monitor

    def find_shortage(self, requirements: ResourceRequirements = MIN_RUNNING_RESOURCES) -> HostResourceError | None:
        try:
            return (
                self._find_kernel_denial()
                or self._find_disk_shortage(requirements)
                or _find_insufficient_limit(requirements)
            )
        except OSError as error:
            return classify_resource_error(error)

    def diagnose_failure(self, error: BaseException, output: str = "") -> HostResourceError | None:
        """Return the shortage that caused `error`, based on its message, a tool's `output` or the host's state."""
        shortage = classify_resource_error(error, output)
        if shortage or isinstance(error, InputError):
            return shortage
        return self.find_shortage()

    def _read_counters(self) -> _KernelCounters:
        return _KernelCounters(
            _read_counter(self._oom_counter_file, "oom_kill"), _read_counter(self._denied_fork_counter_file, "max")
        )

    def _find_kernel_denial(self) -> HostResourceError | None:
        counters = self._read_counters()
        if counters.oom_kill_count > self._baseline.oom_kill_count:
            return _create_error(_Resource.MEMORY, "memory ran out, and the kernel's OOM killer ended a process")
        if counters.denied_fork_count > self._baseline.denied_fork_count:
            return _create_error(_Resource.PROCESSES, "the container's limit on processes (pids.max) was reached")
        return None

    def _find_disk_shortage(self, requirements: ResourceRequirements) -> HostResourceError | None:
        statistics = os.statvfs(self._directory)
        free_bytes = statistics.f_bavail * statistics.f_frsize
        if statistics.f_blocks and free_bytes < requirements.disk_bytes:
            cause = f"TMPDIR ({self._directory}) is full or nearly so, with {free_bytes / MIB:.1f} MiB of space left"
            return _create_error(_Resource.DISK_SPACE, cause)
        if statistics.f_files and statistics.f_favail < _MIN_FREE_INODE_COUNT:
            cause = f"TMPDIR ({self._directory}) is full: it has inodes for {statistics.f_favail} more files"
            return _create_error(_Resource.DISK_SPACE, cause)
        return None


def classify_resource_error(error: BaseException, output: str = "") -> HostResourceError | None:
    """Return the shortage that `error`, an exception in its chain, or a tool's `output` reports."""
    chain = _list_exception_chain(error)
    for exception in chain:
        if isinstance(exception, HostResourceError):
            return exception
        if isinstance(exception, MemoryError):
            return _create_error(_Resource.MEMORY)
    exhausted_resource = _match_symptoms(chain, output)
    if exhausted_resource is None:
        return None
    if exhausted_resource is _Resource.PROCESSES and _is_near_memory_limit():
        # A thread whose stack cannot be mapped fails with the same message as one that exceeds the process limit.
        return _create_error(_Resource.MEMORY)
    return _create_error(exhausted_resource)


def _list_exception_chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while True:
        cause = chain[-1].__cause__ or chain[-1].__context__
        if not cause or cause in chain:
            return chain
        chain.append(cause)


def _match_symptoms(chain: list[BaseException], output: str) -> _Resource | None:
    error_numbers = {exception.errno for exception in chain if isinstance(exception, OSError)}
    lines: list[str] = []
    for text in (output, *map(str, chain)):
        lines += [line for line in text.splitlines() if not _QUOTED_SOURCE_PATTERN.match(line)]
    for kind, symptoms in _SYMPTOMS.items():
        if kind is _Resource.DISK_SPACE and isinstance(chain[0], InputError):
            continue  # the error names one of the user's files, which may be on another file system
        if symptoms.match_error(error_numbers, lines):
            return kind
    return None


def _find_insufficient_limit(requirements: ResourceRequirements) -> HostResourceError | None:
    file_size_limit = _get_soft_limit("FSIZE")
    if file_size_limit is not None and file_size_limit <= requirements.file_size_bytes:
        return _create_error(_Resource.FILE_SIZE)
    descriptor_limit = _get_soft_limit("NOFILE")
    if descriptor_limit is not None:
        open_descriptor_count = len(_list_entry_names("/proc/self/fd"))
        if descriptor_limit < requirements.descriptor_count + open_descriptor_count:
            return _create_error(_Resource.DESCRIPTORS)
    process_limit = _get_soft_limit("NPROC") if os.getuid() else None  # root is exempt
    if process_limit is not None and _has_more_tasks_than(process_limit - requirements.process_count):
        return _create_error(_Resource.PROCESSES)
    if _is_memory_limit_below(requirements.address_space_bytes):
        return _create_error(_Resource.MEMORY)
    return None


def _is_near_memory_limit() -> bool:
    peak_bytes = _read_counter(Path("/proc/self/status"), "VmPeak:") * _KIB
    return _is_memory_limit_below(peak_bytes + _THREAD_ADDRESS_SPACE_BYTES)


def _is_memory_limit_below(byte_count: int) -> bool:
    return any(limit is not None and limit < byte_count for limit in map(_get_soft_limit, ("AS", "DATA")))


def _create_error(kind: _Resource, cause: str | None = None) -> HostResourceError:
    return HostResourceError(cause or _describe_shortage(kind), _REMEDIES[kind])


def _describe_shortage(kind: _Resource) -> str:
    match kind:
        case _Resource.DISK_SPACE:
            return f"TMPDIR ({os.environ.get('TMPDIR', '/tmp')}) is full: no space is left on its disk"
        case _Resource.FILE_SIZE:
            return "a file reached the largest size that `ulimit -f` allows"
        case _Resource.DESCRIPTORS:
            return f"the limit on open files is too low{_format_limit('n', 'NOFILE')}"
        case _Resource.PROCESSES:
            return f"the limit on processes and threads is too low{_format_limit('u', 'NPROC')}"
        case _Resource.MEMORY:
            return f"there is too little memory{_format_limit('v', 'AS', _KIB)}{_format_limit('d', 'DATA', _KIB)}"


def _format_limit(ulimit_option: str, limit_name: str, unit: int = 1) -> str:
    limit = _get_soft_limit(limit_name)
    if limit is None:
        return ""
    return f" (`ulimit -{ulimit_option}` is {limit // unit})"


def _get_soft_limit(name: str) -> int | None:
    """Return the soft limit RLIMIT_`name`, or None if it is unlimited."""
    soft_limit, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return None if soft_limit == resource.RLIM_INFINITY else soft_limit


def _list_entry_names(directory: str) -> list[str]:
    return os.listdir(directory)  # noqa: PTH208


def _has_more_tasks_than(max_task_count: int) -> bool:
    """Return whether this user runs more than `max_task_count` threads. The host's total usually rules that out."""
    host_task_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    if host_task_count <= max_task_count:
        return False
    user_task_count = 0
    for pid in filter(str.isdigit, _list_entry_names("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            status = Path("/proc", pid, "task").stat()
            if status.st_uid == os.getuid():
                user_task_count += status.st_nlink - 2  # a directory has two links, and one per subdirectory
    return user_task_count > max_task_count


def _find_cgroup_file(controller: str, *file_names: str) -> Path | None:
    """Return the first of `file_names` in this process's cgroup or its nearest ancestor, in cgroup v1 or v2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, hierarchy, cgroup_path = line.split(":", 2)
            if hierarchy not in (controller, ""):
                continue
            cgroup = Path(cgroup_path.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                for file_name in file_names:
                    file = _CGROUP_ROOT / hierarchy / directory / file_name
                    if file.exists():
                        return file
    return None


def _read_counter(file: Path | None, name: str) -> int:
    """Return the number on the line of `file` that starts with `name`, or 0 if there is none."""
    if file is None:
        return 0
    try:
        content = file.read_bytes()
    except OSError:
        return 0
    match = re.search(rf"\n{name}\s+(\d+)".encode(), b"\n" + content)
    return int(match[1]) if match else 0
