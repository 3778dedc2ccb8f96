"""A reused sandbox carries no state from one trial to the next."""

import pytest

from support.sandbox_runner import TIMEOUT_SECONDS, SandboxRunner


def run_and_reacquire(sandbox, script):
    """Run `script` and release its workspace. Return a new runner, and whether it reuses that workspace."""
    first_runner = SandboxRunner(sandbox)
    first_runner.run_script(script)
    sandbox.workspace_pool.release_workspace(first_runner.workspace)
    second_runner = SandboxRunner(sandbox)
    return second_runner, second_runner.workspace is first_runner.workspace


def test_workspace_pool_deletes_files_before_reuse(sandbox):
    script = """
        os.makedirs("deep/er")
        os.symlink("/usr", "link")
        os.mkfifo("pipe")
        for path in ("store", "deep/er/journal", "/tmp/draft", "/var/tmp/draft", "/dev/shm/lock"):
            open(path, "w").write("memory")
    """
    runner, is_reused = run_and_reacquire(sandbox, script)
    runner.run_script('assert not any(map(os.path.exists, ["/tmp/draft", "/var/tmp/draft", "/dev/shm/lock"]))')
    runner.run_script('assert os.listdir(".") == []')
    assert is_reused


@pytest.mark.parametrize("script", ['os.chmod(".", 0o500)', 'os.chmod("/var/tmp", 0o500)'])
def test_workspace_pool_discards_a_workspace_whose_directories_changed(sandbox, script):
    runner, is_reused = run_and_reacquire(sandbox, script)
    runner.run_script('open("store", "w"); open("/var/tmp/draft", "w")')
    assert not is_reused


def test_supervisor_leaves_no_process_or_port_from_the_previous_boot(sandbox):
    runner = SandboxRunner(sandbox)
    runner.run_script('server = create_listener(("127.0.0.1", 7770))\nif not os.fork(): time.sleep(600)')
    with runner.start_script('create_listener(("127.0.0.1", 7770)); print(); time.sleep(600)') as process:
        assert process.wait_until(lambda: runner.output, TIMEOUT_SECONDS) and process.wait_until_idle(TIMEOUT_SECONDS)
        assert [pid for pid, *_ in process.list_threads()] == [process.pid]


def test_bubblewrap_gives_each_boot_the_same_pid_and_no_capability(sandbox_factory):
    runner = SandboxRunner(sandbox_factory("bubblewrap"))
    for _ in range(3):
        runner.run_script("""
            assert os.getpid() == 2
            assert all(f"Cap{kind}:\\t{0:016}" in open("/proc/self/status").read() for kind in ("Prm", "Eff", "Amb"))
        """)


def test_workspace_pool_isolates_system_v_memory_between_trials(sandbox_factory):
    script = "import ctypes\nassert ctypes.CDLL(None).shmget(7770, 64, 0o3600) >= 0"  # IPC_CREAT | IPC_EXCL
    runner, _ = run_and_reacquire(sandbox_factory("bubblewrap"), script)
    runner.run_script(script)


def test_bubblewrap_provides_the_standard_devices(sandbox_factory):
    SandboxRunner(sandbox_factory("bubblewrap")).run_script("""
        assert len(open("/dev/urandom", "rb").read(8)) == 8 and open("/dev/zero", "rb").read(1) == bytes(1)
        print("seen", file=open("/dev/stdout", "w"))
        print("unseen", file=open("/dev/null", "w"))
    """)


def test_bubblewrap_provides_a_terminal_to_a_soul_that_opens_one(repo, sandbox_factory):
    sandbox_factory("bubblewrap")
    repo.add_declarations("int posix_openpt(int);").insert_at_boot("if (posix_openpt(2) < 0) exit_program(1);")
    assert repo.run_gate(sandbox="bubblewrap").verdict == "pass"
