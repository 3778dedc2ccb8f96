import fcntl
import os
import subprocess
import threading

import pytest

from support.sandbox_runner import TIMEOUT_SECONDS
from verify.base.errors import SandboxError
from verify.sandbox.native_helpers import write_executable
from verify.sandbox.process import SandboxCommand, SandboxedProcess


@pytest.fixture
def host_file(tmp_path):
    file = tmp_path / "private"
    file.write_text("private text")
    file.chmod(0o600)
    return file


def read_file_state(file):
    status = file.stat()
    return file.read_text(), status.st_mode, status.st_nlink, status.st_mtime_ns, sorted(file.parent.iterdir())


def test_sandbox_denies_reading_and_changing_a_host_file(sandbox_runner, host_file):
    initial_state = read_file_state(host_file)
    sandbox_runner.run_script(f"""
        file = {str(host_file)!r}
        directory = {str(host_file.parent)!r}
        os.symlink(file, "link")
        for path in (file, "link", "/proc/self/root" + file, "/proc/{os.getpid()}/root" + file):
            for flags in (os.O_RDONLY, os.O_WRONLY, os.O_RDONLY | os.O_TRUNC):
                assert not call_succeeds(os.open, path, flags), (path, flags)
            assert not call_succeeds(os.truncate, path, 0)
            assert not call_succeeds(os.chmod, path, 0o777)
            assert not call_succeeds(os.setxattr, path, "user.mark", b"x")
            call_succeeds(os.utime, path, (1, 1))
        assert not call_succeeds(os.link, file, "hard")
        assert not call_succeeds(os.rename, file, "moved")
        assert not call_succeeds(os.unlink, file)
        assert not call_succeeds(os.listdir, directory)
        assert not call_succeeds(os.mkdir, directory + "/new")
        assert not call_succeeds(os.symlink, "x", directory + "/new")
        assert not call_succeeds(os.chmod, os.getcwd() + "/.." * 12 + file, 0o777)
    """)
    assert read_file_state(host_file) == initial_state


def test_sandbox_denies_changing_a_readable_file(sandbox, host_file):
    initial_state = read_file_state(host_file)
    output = bytearray()
    script = 'cat "$0"; chmod 777 "$0"; touch "$0"; truncate -s 0 "$0"; echo x >> "$0"; ln "$0" hard; rm -f "$0"'
    command = SandboxCommand(("/bin/sh", "-c", script, str(host_file)), {"PATH": os.defpath}, (host_file,))
    with SandboxedProcess(
        sandbox, sandbox.acquire_workspace(), command, lambda _, data: output.extend(data)
    ) as process:
        assert process.wait_until(lambda: process.exit_status is not None, TIMEOUT_SECONDS)
        process.drain_events()
    assert b"private text" in output
    assert read_file_state(host_file) == initial_state


def test_sandbox_allows_file_operations_in_the_workspace(sandbox_runner):
    sandbox_runner.run_script("""
        os.mkdir("bin")
        with open("bin/script", "w") as writer:
            writer.write("#!/bin/sh\\nexit 7\\n")
            os.fchmod(writer.fileno(), 0o600)
        assert os.stat("bin/script").st_mode & 0o7777 == 0o600
        os.chmod("script", 0o4700, dir_fd=os.open("bin", os.O_RDONLY))
        assert os.stat("bin/script").st_mode & 0o7777 == 0o700
        assert os.system("bin/script") == 7 << 8
        os.rename("bin/script", "moved")
        os.link("moved", "hard")
        os.truncate("hard", 2)
        assert open("moved").read() == "#!"
    """)


def test_sandboxed_process_inherits_no_variable_descriptor_or_capability(sandbox_runner, host_file, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "secret")
    with host_file.open() as open_file:
        os.set_inheritable(open_file.fileno(), True)
        sandbox_runner.run_script(f"""
            assert set(os.environ) == {{"LC_ALL", "LD_PRELOAD", "GATE_REDIRECTS"}}, os.environ
            assert [fd for fd in range(1024) if call_succeeds(os.fstat, fd)] == [0, 1, 2]
            assert not call_succeeds(open, "/proc/{os.getpid()}/environ")
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
        """)


def test_sandbox_rejects_a_symlink_at_a_mount_point(sandbox, tmp_path):
    workspace = sandbox.acquire_workspace()
    if not any(map(sandbox.launcher_path.is_relative_to, workspace.mounts)):
        pytest.skip("this sandbox creates no mount point in the workspace")
    host_path = workspace.get_host_path(str(sandbox.launcher_path.parent))
    host_path.parent.mkdir(parents=True)
    host_path.symlink_to(tmp_path)
    with (
        pytest.raises(SandboxError, match="link"),
        SandboxedProcess(sandbox, workspace, SandboxCommand(("/bin/true",), {})),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_write_executable_waits_for_a_child_that_holds_the_file_open(tmp_path, monkeypatch):
    original_flock = fcntl.flock
    children = []

    def fork_then_flock(file, operation):
        if operation == fcntl.LOCK_EX:
            children.append(subprocess.Popen(["sleep", "0.2"], pass_fds=[file.fileno()]))
        original_flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", fork_then_flock)
    write_executable(tmp_path / "program", b"#!/bin/sh\nexit 7\n")
    assert subprocess.run([tmp_path / "program"], timeout=TIMEOUT_SECONDS).returncode == 7
    assert children[0].wait(TIMEOUT_SECONDS) == 0


def test_launcher_retries_a_busy_executable(sandbox, tmp_path):
    program = tmp_path / "program"
    write_executable(program, b"#!/bin/sh\nexit 7\n")
    with (
        program.open("ab") as writer,
        SandboxedProcess(
            sandbox, sandbox.acquire_workspace(), SandboxCommand((str(program),), {}, (program,))
        ) as process,
    ):
        threading.Timer(0.1, writer.close).start()
        assert process.wait_until(lambda: process.exit_status is not None, TIMEOUT_SECONDS)
    assert process.exit_status == 7
