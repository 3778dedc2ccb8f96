"""`VirtualClock`, on small programs that each wait in one way."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.minimal_soul import MinimalSoul
from verify.base.run_resources import RunResources
from verify.build.artifacts import EXECUTABLE_FILENAME
from verify.build.cache import get_default_cache_directory
from verify.build.clock_library import build_clock_env
from verify.contract.model import LimitsTable
from verify.runner.tap import TapChannel
from verify.runner.virtual_clock import VirtualClock
from verify.sandbox.backend_selection import open_sandbox
from verify.sandbox.native_helpers import create_system_compiler
from verify.sandbox.process import SandboxCommand, SandboxedProcess

START_TIME = 2_500_000_000
RAW_SYSCALL = "syscall(SYS_{});"
# Each is the only wait of its soul, so no other wait delays the clock while one thread wakes the next.
HEARTBEAT_WAITS = {
    "program": 'system("sleep 60");',
    "child": "if (!fork()) sleep(60), exit(0); wait(0);",
    "join": "pthread_t thread; pthread_create(&thread, 0, sleep_and_notify, 0); pthread_join(thread, 0);",
    "pipe": "static int fds[2]; pipe(fds); pthread_create(&(pthread_t){0}, 0, sleep_and_notify, fds);"
    "read(*fds, fds, 1);",
    "futex": RAW_SYSCALL.format("futex, &(int){0}, 0, 0, &(struct timespec){60}"),
}
TICK_LOOP = "for (long count = 1;; count++) { usleep(200000); if (count % 1000 == 0) show(count); }"
SOUL_BODIES = {
    **{name: f"for (;;) {{ {wait} show(1); }}" for name, wait in HEARTBEAT_WAITS.items()},
    "ticks": TICK_LOOP,
    "child_ticks": f"if (fork()) for (;;) poll(0, 0, 1000); {TICK_LOOP}",
    "busy": "usleep(1000); long start_time = time(0);"
    "for (show(0); clock() < CLOCKS_PER_SEC / 2;); show(time(0) - start_time);",
    "signals_worker": "pthread_create(&(pthread_t){0}, 0, run_worker, 0);"
    "for (;;) sleep(60), pthread_cond_signal(&work);",
    "prints_time": "for (;;) sleep(100), show(time(0));",
    "queries_service": "int fd = socket(AF_INET, SOCK_STREAM, 0);"
    "connect(fd, (void *)&(struct sockaddr_in){AF_INET, 80, {1}}, 16);"
    'write(fd, "?", 1); show(poll(&(struct pollfd){fd, POLLIN}, 1, 900000)); return 0;',
    "daemon": "if (fork()) return 0;",
    "supervisor": "int fd = socket(AF_INET, SOCK_STREAM, 0); listen(fd, 1); if (!fork()) accept(fd, 0, 0), show(1);",
    "raw_late": "sleep(500);" + RAW_SYSCALL.format("nanosleep, &(struct timespec){200}, 0"),
    "raw_futex": '((long (*)(long, ...))dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall"))'
    "(SYS_futex, &(int){0}, 0, 0, &(struct timespec){650});",
    "raw_date": RAW_SYSCALL.format("clock_nanosleep, CLOCK_REALTIME, 1, &(struct timespec){time(0) + 650}, 0"),
    "raw_timer": RAW_SYSCALL.format("timerfd_settime, timerfd_create(1, 0), 0, &(struct itimerspec){{0}, {650}}, 0"),
    "stdio": "int fds[2]; socketpair(AF_UNIX, SOCK_STREAM, 0, fds);"
    'setsockopt(*fds, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){650}, 16); fgetc(fdopen(*fds, "r"));',
}
HEADERS = "dlfcn netinet/in poll pthread stdio stdlib string sys/syscall sys/timerfd sys/wait time unistd"
THREAD_FUNCTIONS = """pthread_cond_t work; pthread_mutex_t lock;
void *sleep_and_notify(void *pipe) { sleep(60); return pipe ? (void *)write(((int *)pipe)[1], "", 1) : 0; }
void *run_worker(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) { pthread_cond_wait(&work, &lock); for (volatile int i = 0; i < 99999; i++); show(1); }
}"""


@pytest.fixture(scope="module")
def soul_build(tmp_path_factory):
    includes = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
    cases = "".join(f'if (!strcmp(getenv("SOUL"), "{name}")) {{ {code} }}\n' for name, code in SOUL_BODIES.items())
    minimal_soul = MinimalSoul(
        tmp_path_factory.mktemp("virtual_clock"),
        f"{includes}{THREAD_FUNCTIONS}\nint main(void) {{ {cases} for (;;) pause(); }}",
    )
    artifacts = minimal_soul.build_programs(get_default_cache_directory(), "sanitized")
    with RunResources() as run_resources:
        directory = run_resources.create_directory("programs")
        artifacts.install_files(directory)
        sandbox = open_sandbox(None, run_resources, create_system_compiler(run_resources), LimitsTable())
        yield sandbox, directory, artifacts.functions


@pytest.fixture
def start_soul(soul_build, monkeypatch):
    """A function that starts a soul and returns its clock, a getter for its output, and its process."""
    monkeypatch.setattr("verify.runner.virtual_clock._MAX_POLL_COUNT", 4)
    sandbox, directory, functions = soul_build

    def launch_soul(name, tick=0):
        gate_socket, probe_socket = map(resources.enter_context, socket.socketpair())
        env = {
            "PATH": "/usr/bin:/bin",
            "SOUL": name,
            "GATE_PROBE": f"{probe_socket.fileno()} {START_TIME * 10**9} 0",
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        command = SandboxCommand(
            (str(directory / EXECUTABLE_FILENAME), "dump"),
            build_clock_env(env, directory),
            (directory,),
            (probe_socket.fileno(),),
        )
        output = bytearray()
        tap = TapChannel(gate_socket, functions)
        process = SandboxedProcess(
            sandbox, sandbox.acquire_workspace(), command, lambda _, data: output.extend(data), create_hanging_handler
        )
        resources.enter_context(process).register_reader(gate_socket, tap.read_events)
        clock = VirtualClock(SimpleNamespace(process=process, tap=tap), 30, tick)
        return clock, lambda: [int(line) for line in output.split()], process

    def create_hanging_handler(address):
        return SimpleNamespace(is_closed=False, receive_data=lambda data: b"")

    with ExitStack() as resources:
        yield launch_soul


@pytest.mark.parametrize(("name", "seconds"), [("ticks", 90_000), ("child_ticks", 2000)])
def test_advance_time_runs_every_tick(start_soul, name, seconds):
    clock, get_output, _ = start_soul(name)
    clock.advance_time(seconds + 100)
    assert (get_output()[-1], clock.coalesced_tick_seconds, clock.blocking_wait) == (seconds * 5, 0, None)


@pytest.mark.parametrize(("tick", "expected_tick_count", "expected_tick_seconds"), [(0, 5000, 34.8), (10, 8000, 10)])
def test_advance_time_coalesces_ticks_after_exact_wakes_unless_contract_sets_tick(
    start_soul, tick, expected_tick_count, expected_tick_seconds
):
    clock, get_output, _ = start_soul("ticks", tick)
    clock.advance_time(87_600, exact_wake_count=3000, coalesced_wake_count=2500)
    assert clock.elapsed_seconds >= 87_600
    assert (get_output()[-1], clock.coalesced_tick_seconds) == (
        expected_tick_count,
        pytest.approx(expected_tick_seconds, abs=0.1),
    )


@pytest.mark.parametrize("name", HEARTBEAT_WAITS)
def test_advance_time_loses_no_heartbeat_between_threads_or_processes(start_soul, name):
    clock, get_output, _ = start_soul(name)
    clock.advance_time(630)
    assert (len(get_output()), clock.blocking_wait) == (10, None)


def test_skip_time_waits_for_thread_that_woke_just_before_round(start_soul):
    clock, get_output, process = start_soul("busy")
    assert process.wait_until(get_output, 60)
    clock._skip_time(clock._get_monotonic_time() + 3600, 0, 0)
    assert process.wait_until(lambda: get_output()[1:], 60)
    assert get_output()[1] < 600


def test_advance_time_waits_for_worker_thread_before_next_heartbeat(start_soul):
    clock, get_output, _ = start_soul("signals_worker")
    clock.advance_time(6030)
    assert len(get_output()) == 100


def test_step_wall_clock_backwards_keeps_sleep_duration(start_soul):
    clock, get_output, _ = start_soul("prints_time")
    clock.advance_time(150)
    clock.step_wall_clock(-86_400)
    clock.advance_time(100)
    assert [timestamp - START_TIME for timestamp in get_output()] == pytest.approx([100, 200 - 86_400], abs=30)


def test_advance_until_expires_wait_for_hanging_service(start_soul):
    clock, get_output, process = start_soul("queries_service")
    assert clock.advance_until(lambda seconds: process.wait_until(get_output, seconds))
    assert get_output() == [0]


@pytest.mark.parametrize("name", ["raw_late", "raw_futex", "raw_date", "raw_timer", "stdio"])
def test_advance_time_reports_real_time_wait_only_when_due(start_soul, name):
    clock, _, _ = start_soul(name)
    clock.advance_time(600)
    assert clock.blocking_wait is None
    clock.advance_time(150)
    assert clock.blocking_wait


def test_advance_time_reports_unreadable_thread_as_blocking_wait(start_soul, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    clock, _, _ = start_soul("prints_time")
    monkeypatch.setattr("verify.runner.real_time_waits._read_unmarked_timeout", raise_permission_error)
    clock.advance_time(60)
    assert "may not read" in clock.blocking_wait


def test_probe_detach_reason_names_daemon_or_forked_server(start_soul):
    clock, _, process = start_soul("daemon")
    assert process.wait_until(lambda: clock.probe_detach_reason, 60)
    assert "daemon" in clock.probe_detach_reason
    clock, get_output, process = start_soul("supervisor")
    assert process.wait_until(lambda: process.network.listening_ports, 60)
    assert clock.probe_detach_reason is None
    with process.open_connection(*process.network.listening_ports.values(), 60):
        assert process.wait_until(lambda: clock.probe_detach_reason and get_output(), 60)
    assert "serves" in clock.probe_detach_reason
