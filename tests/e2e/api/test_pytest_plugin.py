"""The `soul` fixture, in a separate pytest process."""

import os
import subprocess
import sys
from itertools import chain

from junitparser import JUnitXml

from support.soul_repo import CONTRACT_PATH

TEST_MODULE_SOURCE = """
import pytest

def create_memory(soul):
    return soul.http.post("/api/neuron/memory", json={"content": "Once."}).json()["id"]

@pytest.mark.parametrize("repetition", range(3))
def test_store_is_fresh(soul, repetition):
    create_memory(soul)
    assert [node["content"] for node in soul.nodes()].count("Once.") == 1

def test_loss_in_body(soul):
    soul.http.post("/api/neuron/memory/forget", json={"id": create_memory(soul)})

@pytest.fixture
def memory_losing_fixture(soul):
    yield
    test_loss_in_body(soul)

def test_loss_in_teardown(memory_losing_fixture):
    pass

@pytest.mark.soul(genesis=True)
def test_genesis(soul):
    assert soul.forgets() == []
"""


def run_pytest(directory, *arguments, **env):
    inherited_env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-Werror", "--strict-markers", "-pno:hypothesispytest", *arguments]
    return subprocess.run(command, cwd=directory, env=inherited_env | env, capture_output=True, text=True, timeout=300)


def test_plugin_shares_build_between_workers_and_fails_test_with_loss(repo, tmp_path):
    compiler = repo.root / "counting-cc"
    compiler.write_text(f'#!/bin/sh\necho "$*" >> "{tmp_path}/calls"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    repo.replace_text(CONTRACT_PATH, "[build]", '[build]\ntoolchain = "./counting-cc"')
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nsoul_contract = repo/{CONTRACT_PATH}\n")
    (tmp_path / "test_soul.py").write_text(TEST_MODULE_SOURCE)
    process = run_pytest(tmp_path, "-n2", "--junitxml=out.xml", VERIFY_SOUL_CACHE=str(tmp_path / "cache"))
    failures = {}
    for case in chain.from_iterable(JUnitXml.fromfile(str(tmp_path / "out.xml"))):
        for outcome in case.result:
            failures[case.name] = (type(outcome).__name__, "forget.unexpected" in outcome.text)
    assert failures == {"test_loss_in_body": ("Failure", True), "test_loss_in_teardown": ("Error", True)}, (
        process.stdout
    )
    assert "1 failed, 5 passed, 1 error" in process.stdout
    compiler_calls = (tmp_path / "calls").read_text().splitlines()
    assert sum(" -E " in call and call.endswith("dist/soul.c") for call in compiler_calls) == 2
    assert sum("-Wl,-Bsymbolic" in call for call in compiler_calls) == 1


def test_plugin_imports_lazily_and_reports_missing_contract_without_traceback(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    roots = ('verify', 'msgspec', 'requests', 'click', 'cffi')\n"
        "    loaded = {m for m in sys.modules if m.startswith(roots)}\n"
        "    assert loaded == {'verify', 'verify.api', 'verify.api.pytest_plugin'}\n"
        "def test_soul(soul): pass\n"
    )
    process = run_pytest(tmp_path, "--soul-contract=elsewhere.toml")
    assert "1 passed, 1 error" in process.stdout
    assert "elsewhere.toml: no such contract" in process.stdout
    assert "Traceback" not in process.stdout
