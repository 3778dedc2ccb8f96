"""Run a Python script in a sandbox."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from verify.contract.model import LimitsTable
from verify.sandbox.interface import SYSTEM_PATHS
from verify.sandbox.process import SandboxCommand, SandboxedProcess

TIMEOUT_SECONDS = 60
GATE_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.05
PYTHON = Path(sys.executable).resolve()
PRELUDE = """
import errno, os, sys, time
from _socket import *
def call_succeeds(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
def accept(server):
    descriptor, peer = server._accept()
    return socket(server.family, SOCK_STREAM, 0, descriptor), peer
def create_listener(address, family=AF_INET):
    server = socket(family)
    server.bind(address)
    server.listen()
    return server
"""


def skip_or_fail_in_ci(reason):
    """Skip the test, or fail it in CI, where a missing sandbox must not go unnoticed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def run_in_repo(repo, *command, **env):
    return subprocess.run(
        command, cwd=repo.root, env=os.environ | env, capture_output=True, text=True, timeout=GATE_TIMEOUT_SECONDS
    )


def compile_program(output_directory, source, *flags):
    program = output_directory / "program"
    subprocess.run(
        ["cc", "-w", "-xc", "-", "-o", program, *flags], input=source, text=True, check=True, timeout=TIMEOUT_SECONDS
    )
    return program


class SandboxRunner:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.workspace = sandbox.acquire_workspace()
        self.output = bytearray()

    @contextmanager
    def start_script(
        self, script, connection_factory=lambda address: None, on_file_call=None, readable_paths=(), **limits
    ):
        required_paths = (PYTHON, Path(sys.base_prefix, "lib").resolve(), *readable_paths)
        extra_paths = tuple(path for path in required_paths if not any(map(path.is_relative_to, SYSTEM_PATHS)))
        arguments = (str(PYTHON), "-I", "-S", "-u", "-c", PRELUDE + textwrap.dedent(script))
        command = SandboxCommand(arguments, {"LC_ALL": "C.UTF-8"}, extra_paths)
        sandbox = replace(self.sandbox, limits=LimitsTable(**limits))
        with SandboxedProcess(
            sandbox, self.workspace, command, self._append_output, connection_factory, on_file_call
        ) as process:
            yield process

    def _append_output(self, stream, data):
        self.output.extend(data)

    def run_script(self, script, connection_factory=lambda address: None, expected_status=0, **options):
        """Run `script` until it exits, and assert its exit status. A failed assertion in `script` gives status 1."""
        with self.start_script(script, connection_factory, **options) as process:
            assert process.wait_until(lambda: process.exit_status is not None, TIMEOUT_SECONDS)
            process.drain_events()
        assert process.exit_status == expected_status, self.output.decode()
        return process


def find_processes(text):
    """Return the ids of the running processes whose command line contains `text`."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if text.encode() in path.read_bytes():
                pids.append(path.parent.name)
    return pids


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return condition()
