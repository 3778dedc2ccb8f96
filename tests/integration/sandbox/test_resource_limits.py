import secrets
import signal

import pytest

from support.sandbox_runner import TIMEOUT_SECONDS, find_processes, wait_until


@pytest.mark.parametrize(
    ("limit", "limit_value", "script"),
    [
        ("memory_mb", 40, "buffer = b'x' * (60 << 20)"),
        ("disk_mb", 2, "[open(str(n), 'wb').write(bytes(1 << 20)) for n in range(4)]"),
        (
            "disk_mb",
            2,
            "import ctypes; files = [ctypes.CDLL(None).memfd_create(b'x', 0) for _ in range(4)]; "
            "[os.write(file, bytes(1 << 20)) for file in files]",
        ),
        ("output_mb", 1, "print('x' * (2 << 20))"),
        ("processes", 5, "os.system('for n in 1 2 3 4 5 6; do sleep 60 & done')"),
    ],
)
def test_limit_monitor_kills_a_soul_that_exceeds_a_limit(sandbox_runner, limit, limit_value, script):
    with sandbox_runner.start_script(f"{script}; time.sleep(600)", **{limit: limit_value}) as process:
        assert process.wait_until(lambda: process.exit_status is not None, TIMEOUT_SECONDS)
    assert (process.exceeded_limit, process.exit_status) == (limit, -signal.SIGKILL)


def test_limit_monitor_counts_only_allocated_blocks_of_a_sparse_file(sandbox_runner):
    script = """
        import mmap
        file = os.open("map", os.O_CREAT | os.O_RDWR)
        os.posix_fallocate(file, 0, 4096)
        os.truncate(file, 10 << 30)
        mmap.mmap(file, 0)[-1] = 1
        time.sleep(0.25)
    """
    assert not sandbox_runner.run_script(script, disk_mb=2).exceeded_limit


def test_fallocate_beyond_the_disk_limit_kills_the_soul_before_it_runs(sandbox_runner):
    script = "os.posix_fallocate(os.open('f', os.O_CREAT | 1), 0, 9 << 20)"
    assert sandbox_runner.run_script(script, expected_status=-signal.SIGKILL, disk_mb=2).exceeded_limit == "disk_mb"
    assert not sandbox_runner.workspace.get_host_path(f"{sandbox_runner.workspace.home_path}/f").stat().st_size


@pytest.mark.parametrize("last_statement", ["time.sleep(600)", "sys.exit()"])
def test_supervisor_kills_a_daemonised_grandchild_with_the_soul(sandbox_runner, last_statement):
    marker = secrets.token_hex(8)
    script = f"""
        read_end, write_end = os.pipe()  # {marker}
        if not os.fork():
            os.setsid()
            if not os.fork():
                os.setpgid(0, 0)
                os.write(write_end, b"x")
                time.sleep(600)
            os._exit(0)
        print(os.read(read_end, 1))
        {last_statement}
    """
    with sandbox_runner.start_script(script) as process:
        assert process.wait_until(lambda: sandbox_runner.output, TIMEOUT_SECONDS)
        assert sandbox_runner.output.startswith(b"b'x'")
        assert find_processes(marker) or last_statement == "sys.exit()"
    assert wait_until(lambda: not find_processes(marker))
