import subprocess
import sys
from textwrap import indent

import pytest

from support.paths import REPOSITORY_ROOT


def build_function_source(complexity):
    return "def branch(value):\n" + "    if value: pass\n" * (complexity - 1)


def run_complexity_check(path):
    command = [sys.executable, REPOSITORY_ROOT / "scripts/check_complexity.py", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("prefix", "indentation"),
    [
        ("", 0),
        ("lazy import json\nlazy from os import path\n", 0),
        ("async ", 0),
        ("class Outer:\n", 4),
        ("def outer():\n", 4),
        ("def outer():\n    class Inner:\n", 8),
    ],
    ids=["top level", "lazy import", "async", "method", "nested function", "method of local class"],
)
def test_complexity_check_accepts_20_and_rejects_21(tmp_path, prefix, indentation):
    file = tmp_path / "package/module.py"
    file.parent.mkdir()
    file.write_text(prefix + indent(build_function_source(20), " " * indentation))
    assert run_complexity_check(tmp_path).returncode == 0
    file.write_text(prefix + indent(build_function_source(21), " " * indentation))
    process = run_complexity_check(tmp_path)
    assert process.returncode == 1
    assert "branch has complexity 21, expected at most 20" in process.stderr


@pytest.mark.parametrize("filename", ["invalid_script", "missing_directory"])
def test_complexity_check_fails_on_path_that_it_cannot_parse(tmp_path, filename):
    (tmp_path / "invalid_script").write_text("def broken(:\n")
    process = run_complexity_check(tmp_path / filename)
    assert process.returncode == 1
    assert f"{filename}: cannot parse" in process.stderr
