import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.sandbox_runner import (
    GATE_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    find_processes,
    run_in_repo,
    skip_or_fail_in_ci,
    wait_until,
)
from support.soul_repo import CLI_PATH, CONTRACT_PATH, SOUL_PATH

# Runs a command as an unprivileged user, in a user namespace that denies nested ones.
WITHOUT_NAMESPACES = (
    *("bwrap", "--unshare-user", "--disable-userns", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"),
    *("--dev-bind", "/", "/", "--"),
)
# Runs the CLI without Landlock. Under WITHOUT_NAMESPACES, no backend is then available.
NO_LANDLOCK_SCRIPT = """
import sys, verify.cli, verify.sandbox.landlock as landlock
landlock._SYS_LANDLOCK_CREATE_RULESET = -1
sys.exit(verify.cli.main())
"""
OTHER_PLATFORM_SCRIPT = """
# Imported before sys.platform changes: on win32 these import extension modules that Linux lacks.
import asyncio, os, select, shutil, subprocess, sys, uuid, click, verify.cli
sys.platform = sys.argv.pop(1)
if sys.platform == "win32":
    for name in ("fcntl", "resource", "termios", "pty"):
        sys.modules[name] = None
del select.epoll, os.sched_getaffinity
sys.exit(verify.cli.main())
"""


@pytest.fixture
def restricted_prefix():
    if not shutil.which("bwrap") or subprocess.run([*WITHOUT_NAMESPACES, "true"], timeout=TIMEOUT_SECONDS).returncode:
        skip_or_fail_in_ci("needs user namespaces, in order to deny nested ones")
    return WITHOUT_NAMESPACES


@pytest.fixture
def temporary_directory(tmp_path):
    directory = tmp_path / "a temporary directory"
    directory.mkdir()
    return directory


def test_check_falls_back_to_landlock_and_runs_concurrently_on_a_port_in_use(
    repo, restricted_prefix, temporary_directory
):
    with socket.create_server(("127.0.0.1", 0)) as host_listener:
        port = host_listener.getsockname()[1]
        repo.replace_text(SOUL_PATH, 'env_or(EL_STR("NEURON_PORT"), EL_STR("7770"))', f'EL_STR("{port}")')
        repo.replace_text(CONTRACT_PATH, 'NEURON_PORT = "{port}"', "")
        repo.replace_text(CONTRACT_PATH, "[boot]\n", f"[boot]\nport = {port}\n")
        env = os.environ | {"TMPDIR": str(temporary_directory)}
        commands = [[*restricted_prefix, CLI_PATH, "check", "--report", f"json={index}.json"] for index in range(2)]
        gates = [subprocess.Popen(command, cwd=repo.root, env=env) for command in commands]
        assert [gate.wait(GATE_TIMEOUT_SECONDS) for gate in gates] == [0, 0]
    for index in range(2):
        sandbox_record = json.loads((repo.root / f"{index}.json").read_text())["sandbox"]
        assert "landlock" in sandbox_record.values()
        assert sandbox_record["not_confined"]
    assert not list(temporary_directory.iterdir())


def test_check_accepts_a_temporary_directory_with_spaces(repo, sandbox, temporary_directory):
    result = run_in_repo(repo, CLI_PATH, "check", "--sandbox", sandbox.backend.name, TMPDIR=str(temporary_directory))
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(temporary_directory.iterdir())


def test_check_never_runs_the_soul_without_a_sandbox(repo, restricted_prefix, tmp_path):
    marker_file = tmp_path / "ran"
    repo.add_declarations(
        f'#include <stdio.h>\n__attribute__((constructor)) void create_marker(void) {{ fopen("{marker_file}", "w"); }}'
    )
    result = run_in_repo(
        repo, *restricted_prefix, sys.executable, "-c", NO_LANDLOCK_SCRIPT, "check", "--report", "json=report.json"
    )
    assert result.returncode == 3, result.stdout + result.stderr
    report = json.loads((repo.root / "report.json").read_text())
    (finding,) = [finding for check in report["checks"] for finding in check["findings"]]
    assert finding["code"] == "sandbox.unavailable"
    assert "namespace" in finding["message"] and "Landlock is not available" in finding["message"]
    assert "sysctl" in finding["remedy"] and "lsm=" in finding["remedy"]
    assert not marker_file.exists()


def assert_interrupt_cleans_up(repo, temporary_directory, signal_number, marker, *options):
    env = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen([CLI_PATH, "check", *options], cwd=repo.root, env=env, process_group=0) as gate:
        try:
            assert wait_until(lambda: find_processes(marker))
            os.killpg(gate.pid, signal_number)
            assert gate.wait(TIMEOUT_SECONDS) == (130 if signal_number == signal.SIGINT else -signal_number)
        finally:
            gate.kill()
    assert wait_until(lambda: not find_processes(marker) and not find_processes(str(temporary_directory)))
    assert wait_until(lambda: not list(temporary_directory.iterdir()))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_check_leaves_no_soul_running_when_interrupted(repo, sandbox, temporary_directory, signal_number):
    # The shell expands $MARKER, so only the daemon's command line contains its value.
    repo.insert_at_boot('system("setsid sleep 600.$MARKER & sleep 600");')
    marker = str(secrets.randbelow(10**12))
    repo.replace_text(CONTRACT_PATH, "[boot.env]", f'[boot.env]\nMARKER = "{marker}"')
    assert_interrupt_cleans_up(
        repo, temporary_directory, signal_number, f"600.{marker}", "--sandbox", sandbox.backend.name
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_check_leaves_no_compiler_running_when_interrupted(repo, temporary_directory, signal_number):
    marker = f"600.{secrets.randbelow(10**12)}"
    compiler = repo.root / "slow-cc"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-E*) trap "" TERM; sleep {marker};; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    repo.replace_text(CONTRACT_PATH, "[build]", '[build]\ntoolchain = "./slow-cc"')
    assert_interrupt_cleans_up(repo, temporary_directory, signal_number, marker)


@pytest.mark.parametrize(
    ("platform", "arguments"),
    [("darwin", [])] + [("win32", [name]) for name in ("check", "demo", "init", "doctor", "release", "recall")],
)
def test_cli_recommends_the_container_image_on_other_platforms(repo, platform, arguments):
    result = run_in_repo(repo, sys.executable, "-c", OTHER_PLATFORM_SCRIPT, platform, *arguments)
    assert (result.returncode, result.stdout) == (3, "")
    assert "container image" in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["pin"], ["diff", "snapshot.json", "snapshot.json"], ["check", "--help"]]
)
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_cli_runs_commands_without_a_soul_on_other_platforms(repo, platform, arguments):
    result = run_in_repo(repo, sys.executable, "-c", OTHER_PLATFORM_SCRIPT, platform, *arguments)
    assert result.returncode == 0, result.stderr
