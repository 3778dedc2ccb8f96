import errno
import os
import re
import resource
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.paths import REPOSITORY_ROOT
from support.sandbox_runner import TIMEOUT_SECONDS, SandboxRunner, run_in_repo, skip_or_fail_in_ci
from support.soul_repo import CLI_PATH, get_finding_codes
from verify.base import host_resources
from verify.base.errors import HostResourceError, InputError
from verify.base.host_resources import MIN_STARTUP_RESOURCES, HostResourceMonitor, classify_resource_error
from verify.build.toolchain import ToolError
from verify.gate.prepare import Preflight
from verify.sandbox.supervisor import build_start_error

# Fills the disk, cleans up, and fails.
FAILED_SAVE = 'if (system("head -c 99M /dev/zero > big || { rm big; exit 1; }")) exit_program(1);'


def get_normalized_output(result):
    return " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    ("setting", "expected_status", "expected_text"),
    [
        ("umask 277; ulimit -Sn 20", 0, "PASS"),
        ("ulimit -n 30", 3, "`ulimit -n` is 30"),
        ("ulimit -d 200000", 3, "memory"),
    ],
)
def test_check_raises_or_reports_a_low_ulimit(repo, setting, expected_status, expected_text):
    result = run_in_repo(repo, "sh", "-c", f'{setting}; exec "$0" check', CLI_PATH)
    assert result.returncode == expected_status and expected_text in get_normalized_output(result), (
        get_normalized_output(result)
    )


def test_check_reports_a_full_disk_as_a_host_error(repo, tmp_path):
    if not shutil.which("bwrap"):
        skip_or_fail_in_ci("needs bubblewrap, to mount a small disk")
    small_disk = tmp_path / "small"
    small_disk.mkdir()
    mount_command = ("bwrap", "--dev-bind", "/", "/", "--size", str(40 << 20), "--tmpfs", small_disk)
    result = run_in_repo(repo.insert_at_boot(FAILED_SAVE), *mount_command, CLI_PATH, "check", TMPDIR=str(small_disk))
    assert result.returncode == 3 and "is full" in get_normalized_output(result), get_normalized_output(result)


@pytest.mark.parametrize(
    ("error", "expected_remedy"),
    [
        (MemoryError(), "memory"),
        (RuntimeError("can't start new thread"), "ulimit -u"),
        (OSError(errno.EMFILE, ""), "ulimit -n"),
        (ToolError("a.c:9:1: fatal error: error writing to a.s: No space left on device\nterminated."), "TMPDIR"),
        (ToolError("cc1: out of memory allocating 65536 bytes after a total of 9 bytes"), "memory"),
        (ToolError("a.c:1:1: error: expected ';'\n    1 | x // full: No space left on device"), None),
        (InputError("out/soul: cannot write it: No space left on device"), None),
    ],
)
def test_classify_resource_error_returns_the_matching_remedy(error, expected_remedy):
    resource_error = classify_resource_error(error)
    if expected_remedy:
        assert expected_remedy in resource_error.remedy
    else:
        assert resource_error is None


def test_classify_resource_error_attributes_a_thread_failure_to_the_address_space_limit(monkeypatch):
    monkeypatch.setattr(host_resources, "_get_soft_limit", lambda name: 1 << 20 if name == "AS" else None)
    assert "`ulimit -v` is 1024" in classify_resource_error(RuntimeError("can't start new thread")).cause


def test_host_monitor_reports_a_low_process_limit(tmp_path, monkeypatch):
    original_getrlimit = resource.getrlimit
    monkeypatch.setattr(
        resource,
        "getrlimit",
        lambda limit_id: (20, 20) if limit_id == resource.RLIMIT_NPROC else original_getrlimit(limit_id),
    )
    monkeypatch.setattr(os, "getuid", lambda: 1000)  # root is exempt
    assert "`ulimit -u` is 20" in HostResourceMonitor(tmp_path).find_shortage(MIN_STARTUP_RESOURCES).cause


def test_sandboxed_process_distinguishes_an_oom_kill_from_a_self_kill(sandbox, tmp_path, monkeypatch):
    events_file = tmp_path / "memory.events"
    events_file.write_text("max 0\noom_kill 3\n")
    monkeypatch.setattr(sandbox.run_resources.host_monitor, "_oom_counter_file", events_file)
    SandboxRunner(sandbox).run_script("os.kill(os.getpid(), 9)", expected_status=-9)
    with (
        pytest.raises(HostResourceError, match="OOM"),
        SandboxRunner(sandbox).start_script("time.sleep(600)") as process,
    ):
        events_file.write_text("max 0\noom_kill 4\n")
        os.kill(process.pid, 9)


def test_build_start_error_reports_an_existing_seccomp_listener(sandbox):
    """A launcher inside a sandbox finds a listener already installed, as it does under WSL2."""
    script = f"""
        import socket, subprocess
        control_socket, launcher_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        status_socket, _ = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [{str(sandbox.launcher_path)!r}, "0", "soul", str(launcher_end.fileno())]
        subprocess.Popen(arguments, pass_fds=[launcher_end.fileno()])
        command_file = os.open("command", os.O_CREAT | os.O_RDWR)
        os.write(command_file, b"0 2 0 /bin/true ".replace(b" ", bytes(1)))
        read_end, write_end = os.pipe()
        socket.send_fds(control_socket, [b"R."], [command_file, status_socket.fileno(), write_end])
        print(os.read(read_end, 999).decode())
    """
    runner = SandboxRunner(sandbox)
    runner.run_script(script)
    start_error = build_start_error(runner.output.decode().strip(), sandbox.backend)
    assert "WSL2" in start_error.cause


def test_gate_reports_only_the_type_and_location_of_an_internal_error(repo, monkeypatch):
    monkeypatch.setattr(Preflight, "build_soul", lambda *_: {}["a private memory"])
    result = repo.run_gate()
    assert get_finding_codes(result) == {"witness.internal_error"}
    assert "KeyError in verify." in result.findings[0].message and "private memory" not in repr(result)


@pytest.mark.parametrize(("ci", "expected_summary"), [("true", "1 error"), ("", "1 skipped")])
def test_sandbox_fixture_fails_in_ci_and_skips_elsewhere_if_a_backend_is_missing(tmp_path, ci, expected_summary):
    (tmp_path / "no_landlock.py").write_text(
        "import verify.sandbox.landlock as landlock\nlandlock._SYS_LANDLOCK_CREATE_RULESET = -1"
    )
    test_file = Path(__file__).with_name("test_filesystem.py")
    test_id = f"{test_file}::test_sandbox_allows_file_operations_in_the_workspace[landlock]"
    command = [sys.executable, "-m", "pytest", "-p", "no_landlock", "-p", "no:cacheprovider", test_id]
    result = run_in_repo(SimpleNamespace(root=tmp_path), *command, f"--basetemp={tmp_path}/inner", CI=ci)
    assert expected_summary in result.stdout and result.returncode == bool(ci)


def test_sandboxed_process_reports_a_denial_only_until_a_program_tolerates_it(sandbox):
    sandbox = replace(sandbox, tolerated_denials=set())
    io_uring_script = "import ctypes; assert ctypes.CDLL(None).syscall(425, 8, 0) < 0\n"
    (denial,) = SandboxRunner(sandbox).run_script(f"{io_uring_script}sys.exit(9)", expected_status=9).denials
    assert "io_uring" in denial.cause
    runner = SandboxRunner(sandbox)
    with runner.start_script(f"{io_uring_script}print(1); time.sleep(600)") as process:
        assert process.wait_until(lambda: runner.output, TIMEOUT_SECONDS) and process.wait_until_idle(TIMEOUT_SECONDS)
    assert not SandboxRunner(sandbox).run_script(f"{io_uring_script}sys.exit(9)", expected_status=9).denials


def test_dockerfile_base_image_has_a_sanitizer_that_starts_in_a_container():
    """The sanitizer of Debian 12's gcc 12 does not start. Each later release has gcc 14 or newer."""
    (base_image,) = re.findall(r"(?m)^FROM (\S+)", (REPOSITORY_ROOT / "Dockerfile").read_text())
    assert re.fullmatch(r"\S+-(trixie|forky)", base_image)
