"""Time every command, the Python API and the pytest fixture, with a warm cache, on a small and a large input."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark.baseline_comparison import GATE_EXECUTABLE
from benchmark.timing import Job
from benchmark.workload import create_repository

_TEST_COUNT = 10
_TEST_SOURCE = f"""import pytest

@pytest.mark.parametrize("number", range({_TEST_COUNT}))
def test_alive(soul, number):
    assert soul.http.get("/health").ok
"""
_BOOT_SOURCE = "import verify\nwith verify.boot() as soul: soul.http.get('/health')"
_RUNTIME_VERSION = "v1.0.0-20260501"
_PUBLIC_KEY_OPTION = ("--key", "../key.pub")
_COMMANDS = {
    "`pin`": (GATE_EXECUTABLE, "pin"),
    "`doctor`": (GATE_EXECUTABLE, "doctor"),
    "`init`": (GATE_EXECUTABLE, "--contract", "drafted.toml", "init"),
    "`audit`": (GATE_EXECUTABLE, "audit"),
    "`check`": (GATE_EXECUTABLE, "check"),
    "`check --sandbox landlock`": (GATE_EXECUTABLE, "check", "--sandbox", "landlock"),
    "`check`, writing all five reports": (
        *(GATE_EXECUTABLE, "check"),
        *(f"--report={name}=report.{name}" for name in ("json", "junit", "sarif", "markdown", "html")),
    ),
    "`check --deep`": (GATE_EXECUTABLE, "check", "--deep"),
    "`diff`": (GATE_EXECUTABLE, "diff", "snapshot.json", "snapshot.json"),
    "`vendor`": (GATE_EXECUTABLE, "vendor", f"vendor/el-runtime/{_RUNTIME_VERSION}", "--version", _RUNTIME_VERSION),
    "`release`": (GATE_EXECUTABLE, "release", "--key", "../key.pem"),
    "`verify-release`": (GATE_EXECUTABLE, "verify-release", "out/soul", *_PUBLIC_KEY_OPTION),
    "`publish`": (GATE_EXECUTABLE, "publish", "out/soul", *_PUBLIC_KEY_OPTION, "--", "true", "{artifact}"),
    "`recall`, 75 queries": (GATE_EXECUTABLE, "recall", "--report", "json=recall.json"),
    "`compare`": (GATE_EXECUTABLE, "compare", "recall.json", "recall.json"),
    "`ablate`, the example's plan": (GATE_EXECUTABLE, "ablate", "ablation.toml"),
    "`verify.check()`": (sys.executable, "-c", "import verify; verify.check()"),
    "`verify.boot()` and one request": (sys.executable, "-c", _BOOT_SOURCE),
    f"pytest, {_TEST_COUNT} tests with the `soul` fixture": (sys.executable, "-m", "pytest", "-q", "test_soul.py"),
}


def measure_commands(directory: Path, seed: int, run_count: int) -> Iterator[str]:
    yield "| Command | The example's size | 33,000 lines, 47 MB store |\n|---|---|---|"
    _generate_keys(directory)
    env = {"VERIFY_SOUL_CACHE": str(directory / "cache")}
    roots = [
        create_repository(directory / "small", seed, source_scale=0),
        create_repository(directory / "large", seed, store_scale=1),
    ]
    for root in roots:
        (root / "test_soul.py").write_text(_TEST_SOURCE)

    def delete_drafts() -> None:
        for draft in directory.glob("*/drafted.*"):
            draft.unlink()

    for name, arguments in _COMMANDS.items():
        durations = [_measure_warm_median(Job(arguments, root, env), run_count, delete_drafts) for root in roots]
        cells = " | ".join(f"{seconds:.2f} s" for seconds in durations)
        yield f"| {name} | {cells} |"
    demo_seconds = _measure_warm_median(Job((GATE_EXECUTABLE, "demo"), directory, env), run_count, lambda: None)
    yield f"| `demo` | {demo_seconds:.2f} s | |"


def _measure_warm_median(job: Job, run_count: int, after_each_run: Callable[[], None]) -> float:
    """Return the median time of `run_count` runs, after one more that warms the cache."""
    durations = []
    for _ in range(1 + run_count):
        durations.append(job.measure_seconds())
        after_each_run()
    return statistics.median(durations[1:])


def _generate_keys(directory: Path) -> None:
    for arguments in ("genpkey -algorithm ed25519 -out key.pem", "pkey -in key.pem -pubout -out key.pub"):
        subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, timeout=60)
