"""Measure time and memory at ten times the source and ten times the store."""

from collections.abc import Iterator
from pathlib import Path

from benchmark.baseline_comparison import BenchmarkRepository
from benchmark.timing import measure_median_seconds
from benchmark.workload import create_repository

_MAX_RUN_COUNT = 3  # the largest inputs are slow
_INPUTS = (  # description, source scale, store scale
    ("33,000 lines", 1, 0),
    ("330,000 lines", 10, 0),
    ("33,000 lines, 47 MB store", 1, 1),
    ("33,000 lines, 470 MB store", 1, 10),
)


def measure_growth(directory: Path, seed: int, run_count: int) -> Iterator[str]:
    yield "| Input | Cold | One function edited | Nothing changed | Peak memory, cold | Peak memory, warm |"
    yield "|---|---|---|---|---|---|"
    run_count = min(run_count, _MAX_RUN_COUNT)
    for description, source_scale, store_scale in _INPUTS:
        root = create_repository(directory / f"{source_scale}-{store_scale}", seed, source_scale, store_scale)
        repo = BenchmarkRepository(root, Path(__file__).with_name("baseline.sh"))
        job = repo.build_gate_job()
        cold_megabytes = job.measure_peak_megabytes()
        (cold_seconds,) = measure_median_seconds([job], run_count, repo.clear_cache)
        (edited_seconds,) = measure_median_seconds([job], run_count, repo.edit_function)
        (warm_seconds,) = measure_median_seconds([job], run_count)
        time_cells = f"{cold_seconds:.2f} s | {edited_seconds:.2f} s | {warm_seconds:.2f} s"
        memory_cells = f"{cold_megabytes:,.0f} MB | {job.measure_peak_megabytes():,.0f} MB"
        yield f"| {description} | {time_cells} | {memory_cells} |"
