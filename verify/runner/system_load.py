"""Measure the machine's load and a process's CPU time, so that timeouts do not blame a soul for other programs."""

import os
import time
from functools import lru_cache
from pathlib import Path

from verify.base.run_resources import get_cpu_count
from verify.sandbox.procfs import iter_process_tree, read_proc_file

_MAX_LOAD_FACTOR = 20  # keeps every timeout finite on an overloaded machine
_LOAD_SAMPLES_PER_SECOND = 10
# utime, stime, cutime and cstime, among the fields that follow the command name in /proc/PID/stat.
_CPU_TIME_FIELDS = slice(11, 15)


def get_load_factor() -> float:
    """Return how many times slower than on an idle machine a program may run. Timeouts are multiplied by this."""
    return _read_load_factor(int(time.monotonic() * _LOAD_SAMPLES_PER_SECOND))


@lru_cache(1)
def _read_load_factor(sample_number: int) -> float:
    """Read the load from /proc. `sample_number` is only the cache key."""
    runnable_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    other_runnable_count = runnable_count - 1  # excludes the calling thread
    load_per_cpu = max(os.getloadavg()[0], other_runnable_count) / get_cpu_count()
    return min(max(1, load_per_cpu), _MAX_LOAD_FACTOR)


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of process `pid` and its descendants, both running and reaped."""
    tick_count = 0
    for member_pid, _ in iter_process_tree(pid):
        fields = read_proc_file(f"/proc/{member_pid}/stat").rpartition(b")")[2].split()
        tick_count += sum(map(int, fields[_CPU_TIME_FIELDS]))
    return tick_count / os.sysconf("SC_CLK_TCK")
