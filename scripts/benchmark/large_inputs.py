"""Time the gate on a soul with a fast loop, large stores, many losses and many routes."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmark.baseline_comparison import GATE_EXECUTABLE, BenchmarkRepository, format_comparison_row
from benchmark.timing import Job, get_file_megabytes, measure_median_seconds
from benchmark.workload import create_graph_repository, create_repository, create_routes_repository

_CHECKOUT_DIRECTORY = Path(__file__).parents[2]
_ARCHIVE_TIMEOUT_SECONDS = 60
_MAX_DEEP_RUN_COUNT = 3  # `--deep` is slow
_LOST_NODE_COUNT = 20_000
_RECORD_TYPE_COUNTS = (0, 47)  # each type adds four routes
_FORGET_SMALL_NODES_C = """el_val_t small = engram_find_by_label_json(EL_STR("small"), 100000);
  for (const char *at = EL_CSTR(small); (at = strstr(at, "\\"id\\":\\"")); at += 6) {
    mem_forget(str_slice(EL_STR(strndup(at + 6, 20)), 0, strcspn(at + 6, "\\"")));
  }"""


def measure_busy_soul(
    busy_root: Path, idle_root: Path, baseline_script: Path, released_revision: str, run_count: int
) -> Iterator[str]:
    yield "| Situation | Against | Its time | The gate's | Ratio |\n|---|---|---|---|---|"
    repo = BenchmarkRepository(busy_root, baseline_script)
    released_directory = busy_root.with_name("released")
    _extract_revision(released_revision, released_directory)
    env = {"PYTHONPATH": str(released_directory), "VERIFY_SOUL_CACHE": str(released_directory / "cache")}
    check_jobs = [Job([GATE_EXECUTABLE, "check"], busy_root, env), repo.build_gate_job()]
    measure_median_seconds(check_jobs, 1)  # warms the caches
    durations = measure_median_seconds(check_jobs, run_count)
    yield format_comparison_row("Busy soul, warm `check`", f"the gate at {released_revision}", *durations)
    repo.build_gate_job("--deep").measure_seconds()
    deep_jobs = [BenchmarkRepository(idle_root, baseline_script).build_baseline_job(), repo.build_gate_job("--deep")]
    durations = measure_median_seconds(deep_jobs, min(run_count, _MAX_DEEP_RUN_COUNT))
    yield format_comparison_row("Busy soul, warm `--deep`", "one cold run of the baseline", *durations)


def _extract_revision(revision: str, directory: Path) -> None:
    directory.mkdir()
    archive = subprocess.run(
        ["git", "archive", revision],
        cwd=_CHECKOUT_DIRECTORY,
        capture_output=True,
        check=True,
        timeout=_ARCHIVE_TIMEOUT_SECONDS,
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True, timeout=_ARCHIVE_TIMEOUT_SECONDS)
    Job([sys.executable, "-m", "compileall", "-q", "verify"], directory).measure_seconds()


def measure_large_inputs(directory: Path, seed: int) -> Iterator[str]:
    yield "| Input | Time | Result |\n|---|---|---|"
    env = {"VERIFY_SOUL_CACHE": str(directory / "cache")}
    graph_root = create_graph_repository(directory / "graph", seed)
    yield _measure_large_store("100,000 small nodes and 250,000 edges", graph_root, env)
    texts_root = create_repository(directory / "texts", seed, source_scale=0, store_scale=2)
    yield _measure_large_store("Long texts", texts_root, env)
    yield _measure_mass_loss(create_graph_repository(directory / "losses", seed, _LOST_NODE_COUNT, edge_count=0), env)
    for type_count in _RECORD_TYPE_COUNTS:
        yield _measure_exploration(create_routes_repository(directory / f"routes-{type_count}", seed, type_count), env)


def _measure_large_store(description: str, root: Path, env: dict[str, str]) -> str:
    job = Job([GATE_EXECUTABLE, "check"], root, env)
    store_megabytes = get_file_megabytes(root / "snapshot.json")
    process_megabytes = job.measure_largest_process_megabytes()
    ratio = process_megabytes / store_megabytes
    result = f"The largest process is {process_megabytes:,.0f} MB, {ratio:.1f} times the snapshot"
    return f"| {description}, {store_megabytes:.0f} MB | {job.measure_seconds():.1f} s | {result} |"


def _measure_mass_loss(root: Path, env: dict[str, str]) -> str:
    source_file = root / "dist/soul.c"
    source_file.write_text(source_file.read_text().replace("/* booted */", _FORGET_SMALL_NODES_C))
    arguments = [GATE_EXECUTABLE, "check", "--report=html=r.html", "--report=json=r.json"]
    seconds = Job(arguments, root, env, expects_success=False).measure_seconds()
    sizes = f"HTML {get_file_megabytes(root / 'r.html'):.1f} MB, JSON {get_file_megabytes(root / 'r.json'):.1f} MB"
    return f"| {_count_lost_nodes(root / 'r.json'):,} memories lost | {seconds:.1f} s | Reports: {sizes} |"


def _measure_exploration(root: Path, env: dict[str, str]) -> str:
    seconds = Job([GATE_EXECUTABLE, "check", "--deep", "--report=json=r.json"], root, env).measure_seconds()
    routes = json.loads((root / "r.json").read_text())["routes"]
    request_count = sum(route["requests"] for route in routes)
    return f"| {len(routes)} routes, `--deep` | {seconds:.1f} s | {request_count:,} varied requests |"


def _count_lost_nodes(report_file: Path) -> int:
    node_ids = set()
    for check in json.loads(report_file.read_text())["checks"]:
        for finding in check["findings"]:
            node_ids.update(node["id"] for node in finding["nodes"])
    return len(node_ids)
