"""Run a command, and measure its wall time or the memory of all of its processes."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from verify.sandbox.procfs import iter_process_tree

TIMEOUT_SECONDS = 1800
BYTES_PER_MEGABYTE = 1e6
_BYTES_PER_KIBIBYTE = 1024
_MEMORY_POLL_INTERVAL_SECONDS = 0.01


@dataclass(frozen=True)
class Job:
    arguments: Sequence[str | Path]
    working_directory: Path
    env: dict[str, str] = field(default_factory=dict)
    expects_success: bool = True  # the opposite outcome invalidates the measurement and stops the benchmark

    def measure_seconds(self) -> float:
        start_time = time.perf_counter()
        process = subprocess.run(
            self.arguments,
            cwd=self.working_directory,
            env=os.environ | self.env,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
        elapsed_seconds = time.perf_counter() - start_time
        if (process.returncode == 0) != self.expects_success:
            output = (process.stdout + process.stderr).decode()
            raise SystemExit(f"{self.arguments} exited {process.returncode}:\n{output}")
        return elapsed_seconds

    def measure_largest_process_megabytes(self) -> float:
        """Return the maximum resident set size of any single process of the command."""
        with self._start_process() as process:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if (process.returncode == 0) != self.expects_success:
            raise SystemExit(f"{self.arguments} exited {process.returncode}")
        return usage.ru_maxrss * _BYTES_PER_KIBIBYTE / BYTES_PER_MEGABYTE

    def measure_peak_megabytes(self) -> float:
        """Return the peak proportional set size of the process tree. This run is not timed, since polling slows it."""
        peak_kibibytes = 0
        with self._start_process() as process:
            while process.poll() is None:
                total_kibibytes = sum(_read_pss_kibibytes(pid) for pid, _ in iter_process_tree(process.pid))
                peak_kibibytes = max(peak_kibibytes, total_kibibytes)
                time.sleep(_MEMORY_POLL_INTERVAL_SECONDS)
        return peak_kibibytes * _BYTES_PER_KIBIBYTE / BYTES_PER_MEGABYTE

    def _start_process(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self.arguments, cwd=self.working_directory, env=os.environ | self.env, stdout=subprocess.DEVNULL
        )


def _read_pss_kibibytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return 0


def get_file_megabytes(file: Path) -> float:
    return file.stat().st_size / BYTES_PER_MEGABYTE


def measure_median_seconds(
    jobs: Sequence[Job], run_count: int, before_each_round: Callable[[], object] = lambda: None
) -> list[float]:
    """Return each job's median time. Runs are interleaved, so that a change in load affects all jobs equally."""
    rounds = []
    for _ in range(run_count):
        before_each_round()
        rounds.append([job.measure_seconds() for job in jobs])
    return [statistics.median(durations) for durations in zip(*rounds, strict=True)]
