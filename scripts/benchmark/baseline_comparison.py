"""Time `check` and the baseline shell script, in each situation that has a performance target."""

import itertools
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark.timing import Job, get_file_megabytes, measure_median_seconds

GATE_EXECUTABLE = str(Path(sys.executable).with_name("verify-soul-contract"))
_FUNCTION_HEADER = re.compile(r"^el_val_t \w+\(el_val_t (\w+), el_val_t \w+\) \{$", re.M)
_EDIT_STRIDE = 97  # a prime, so that successive edits change different functions


class BenchmarkRepository:
    """A pinned repository with its own caches, on which both the gate and the baseline script run."""

    def __init__(self, root: Path, baseline_script: Path) -> None:
        self._root = root
        self._baseline_script = baseline_script
        self._cache_directory = root.with_name(f"{root.name}-cache")
        self._edit_numbers = itertools.count()
        self.pin_runtime()

    def pin_runtime(self) -> None:
        Job([GATE_EXECUTABLE, "pin"], self._root).measure_seconds()
        Job([self._baseline_script, "pin"], self._root).measure_seconds()

    def build_gate_job(self, *options: str, expects_success: bool = True) -> Job:
        env = {"VERIFY_SOUL_CACHE": str(self._cache_directory)}
        return Job([GATE_EXECUTABLE, "check", *options], self._root, env, expects_success)

    def build_baseline_job(self, use_ccache: bool = False, expects_success: bool = True) -> Job:
        env = {"CC": "ccache cc", "CCACHE_DIR": f"{self._cache_directory}-ccache"} if use_ccache else {"CC": "cc"}
        return Job([self._baseline_script, "check"], self._root, env, expects_success)

    def build_cached_jobs(self) -> list[Job]:
        return [self.build_baseline_job(use_ccache=True), self.build_gate_job()]

    def clear_cache(self) -> None:
        shutil.rmtree(self._cache_directory, ignore_errors=True)

    def warm_caches(self) -> None:
        self.clear_cache()
        measure_median_seconds(self.build_cached_jobs(), 1)

    def edit_function(self) -> None:
        def insert_statement(header: re.Match[str], edit_number: int) -> str:
            parameter = header[1]
            return f'{header[0]}\n  {parameter} = el_str_concat({parameter}, EL_STR("edit {edit_number}"));'

        self._replace_function_header(insert_statement)

    def add_function(self) -> None:
        def insert_function(header: re.Match[str], edit_number: int) -> str:
            return f"el_val_t added_{edit_number}(el_val_t text) {{\n  return str_len(text);\n}}\n\n{header[0]}"

        self._replace_function_header(insert_function)

    def remove_builtin(self) -> None:
        for file in self._root.glob("vendor/**/*.c"):
            file.write_text(file.read_text().replace("engram_prune_telemetry(", "engram_trim_telemetry("))
        self.pin_runtime()

    def _replace_function_header(self, build_replacement: Callable[[re.Match[str], int], str]) -> None:
        file = self._root / "dist/soul.c"
        edit_number = next(self._edit_numbers)
        source = file.read_text()
        headers = list(_FUNCTION_HEADER.finditer(source))
        header = headers[(len(headers) // 3 + _EDIT_STRIDE * edit_number) % len(headers)]
        file.write_text(source[: header.start()] + build_replacement(header, edit_number) + source[header.end() :])


def measure_against_baseline(
    root: Path, large_store_root: Path, baseline_script: Path, run_count: int
) -> Iterator[str]:
    yield "| Situation | Baseline | Its time | The gate's | Ratio |\n|---|---|---|---|---|"
    repo = BenchmarkRepository(root, baseline_script)
    yield from _measure_cold_cache(repo, run_count)
    yield from _measure_warm_cache(repo, run_count)
    repo.remove_builtin()
    failing_jobs = [repo.build_baseline_job(expects_success=False), repo.build_gate_job(expects_success=False)]
    durations = measure_median_seconds(failing_jobs, run_count, repo.clear_cache)
    yield format_comparison_row("A builtin declared but not defined, cold", "no ccache", *durations)
    yield _measure_large_store(large_store_root, baseline_script, run_count)


def _measure_cold_cache(repo: BenchmarkRepository, run_count: int) -> Iterator[str]:
    gate_jobs = {
        "Cold, empty cache": repo.build_gate_job(),
        "Cold, with `--out`": repo.build_gate_job("--no-cache", "--out", "out"),
        "`--smoke`, cold": repo.build_gate_job("--no-cache", "--smoke"),
    }
    jobs = [repo.build_baseline_job(), *gate_jobs.values()]
    baseline_seconds, *gate_durations = measure_median_seconds(jobs, run_count, repo.clear_cache)
    for situation, gate_seconds in zip(gate_jobs, gate_durations, strict=True):
        yield format_comparison_row(situation, "no ccache", baseline_seconds, gate_seconds)


def _measure_warm_cache(repo: BenchmarkRepository, run_count: int) -> Iterator[str]:
    repo.warm_caches()
    jobs = [repo.build_baseline_job(), *repo.build_cached_jobs()]
    uncached_seconds, ccache_seconds, gate_seconds = measure_median_seconds(jobs, run_count)
    yield format_comparison_row("Nothing changed", "no ccache", uncached_seconds, gate_seconds)
    yield format_comparison_row("Nothing changed", "warm ccache", ccache_seconds, gate_seconds)
    edits = {"One function edited": repo.edit_function, "One function added": repo.add_function}
    for situation, apply_edit in edits.items():
        durations = measure_median_seconds(repo.build_cached_jobs(), run_count, apply_edit)
        yield format_comparison_row(situation, "warm ccache", *durations)


def _measure_large_store(root: Path, baseline_script: Path, run_count: int) -> str:
    repo = BenchmarkRepository(root, baseline_script)
    repo.warm_caches()
    store_megabytes = get_file_megabytes(root / "snapshot.json")
    durations = measure_median_seconds(repo.build_cached_jobs(), run_count)
    peak_megabytes = repo.build_gate_job().measure_peak_megabytes()
    situation = f"{store_megabytes:.0f} MB store, nothing changed (peak {peak_megabytes:.0f} MB)"
    return format_comparison_row(situation, "warm ccache", *durations)


def format_comparison_row(situation: str, baseline_name: str, baseline_seconds: float, gate_seconds: float) -> str:
    if gate_seconds <= baseline_seconds:
        ratio = f"{baseline_seconds / gate_seconds:.2f}x faster"
    else:
        ratio = f"{gate_seconds / baseline_seconds:.2f}x slower"
    return f"| {situation} | {baseline_name} | {baseline_seconds:.2f} s | {gate_seconds:.2f} s | {ratio} |"
