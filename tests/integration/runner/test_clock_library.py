"""The clock library returns what libc returns, for valid and invalid arguments."""

import subprocess

import pytest

from support.minimal_soul import MinimalSoul
from verify.base.run_resources import RunResources
from verify.build.cache import BuildCache
from verify.build.clock_library import build_clock_library, needs_executable_stack
from verify.build.toolchain import Toolchain

HEADERS = "errno pthread semaphore stdio sys/epoll sys/socket sys/time sys/timerfd threads time unistd"
CALLS = [
    *(f"clock_gettime({clock_id}, &time_value)" for clock_id in range(-1, 18)),
    *(f"clock_nanosleep({clock_id}, 0, &short_timeout, NULL)" for clock_id in range(18) if clock_id != 2),
    *(f"timespec_get(&time_value, {base})" for base in range(-1, 6)),
    "nanosleep(NULL, NULL)",
    "nanosleep(&invalid, NULL)",
    "thrd_sleep(&invalid, NULL)",
    "epoll_pwait2(epoll_create1(0), &(struct epoll_event){0}, 1, &invalid, NULL)",
    "pthread_mutex_timedlock(&mutex, &invalid)",
    "pthread_mutex_timedlock(&mutex, &invalid)",
    "pthread_mutex_clocklock(&mutex, CLOCK_BOOTTIME, &short_timeout)",
    "pthread_cond_timedwait(&condition, &mutex, &invalid)",
    "pthread_cond_clockwait(&condition, &mutex, 99, &short_timeout)",
    "sem_timedwait(&semaphore, &invalid)",
    "sem_clockwait(&semaphore, CLOCK_TAI, &short_timeout)",
    "timerfd_settime(timerfd_create(CLOCK_MONOTONIC, 0), 64, &(struct itimerspec){0}, NULL)",
    "timerfd_settime(timerfd_create(CLOCK_MONOTONIC, 0), 0, NULL, NULL)",
    "ualarm(1000000, 0)",
    "(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {100, 499000}}, NULL), alarm(0) <= 100)",
    "read(sockets[0], &time_value, 0)",
]
SETUP = """
    struct timespec time_value, short_timeout = {0, 1000}, invalid = {0, 2000000000};
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    int sockets[2], result;
    socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000}, sizeof(struct timeval));
"""


@pytest.fixture
def toolchain(tmp_path):
    with RunResources() as run_resources:
        yield Toolchain(MinimalSoul(tmp_path / "repo").contract, run_resources, cache=BuildCache(None))


def build_library(toolchain, **options):
    return build_clock_library(toolchain, BuildCache(None), toolchain.create_directory("clock"), **options)


def compile_main(toolchain, directory, body):
    includes = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
    source = f"#define _GNU_SOURCE\n{includes}int main(void) {{ {body} }}"
    toolchain.run_compiler("-w", "-xc", "-", "-o", directory / "program", "-lpthread", source=source.encode())
    return directory / "program"


def run_program(program, *preloaded_libraries):
    env = {"LD_PRELOAD": ":".join(map(str, preloaded_libraries)), "GATE_PROBE": "1"}
    return subprocess.run([program], env=env, capture_output=True, text=True, check=True, timeout=60).stdout


def test_clock_library_matches_libc_return_values_and_errno(toolchain, tmp_path):
    statement_template = 'errno = 0; result = {0}; printf("%s: %d, errno %d\\n", "{0}", result, result ? errno : 0);'
    program = compile_main(toolchain, tmp_path, SETUP + "\n".join(map(statement_template.format, CALLS)))
    expected = run_program(program).splitlines()
    assert len(expected) == len(CALLS)
    assert run_program(program, build_library(toolchain)).splitlines() == expected


def test_timespec_get_supports_bases_of_newer_libc(toolchain, tmp_path):
    """Base 2, TIME_MONOTONIC, reads the virtual clock. Base 3, TIME_ACTIVE, is CPU time and is passed through."""
    newer_libc = b"int timespec_get(long *seconds, int base) { *seconds = -7; return base; }"
    toolchain.run_compiler("-w", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "newer.so", source=newer_libc)
    body = """
        struct timespec before, monotonic, active;
        clock_gettime(CLOCK_MONOTONIC, &before);
        int monotonic_base = timespec_get(&monotonic, 2), active_base = timespec_get(&active, 3);
        printf("%d %d %d %ld", monotonic_base, monotonic.tv_sec >= before.tv_sec, active_base, active.tv_sec);
    """
    library_path = build_library(toolchain)
    assert run_program(compile_main(toolchain, tmp_path, body), library_path, tmp_path / "newer.so") == "2 1 3 -7"


@pytest.mark.parametrize("executable_stack", [False, True])
def test_clock_library_requests_executable_stack_only_when_configured(toolchain, executable_stack):
    library_path = build_library(toolchain, executable_stack=executable_stack)
    assert needs_executable_stack(toolchain, [library_path]) == executable_stack
