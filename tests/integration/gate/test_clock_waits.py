"""The virtual clock advances ten minutes under every kind of wait, or the verdict reports that it did not."""

import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_finding_codes
from support.soul_variants import (
    SELF_ID,
    SHUTDOWN_HOOK_STATEMENT,
    SNAPSHOT_C,
    add_boot_settings,
    add_libc_source,
    add_snapshot_nodes,
    assert_passes,
    filter_findings,
    format_forget_call,
    get_lost_nodes,
    insert_in_heartbeat,
    make_memory_node,
)

MONOTONIC_DEADLINE = "struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); t.tv_sec += 60;"
REALTIME_DEADLINE = "struct timespec t; clock_gettime(CLOCK_REALTIME, &t); t.tv_sec += 60;"
ONE_MINUTE_WAITS = {
    "sleep": "sleep(60);",
    "usleep": "for (int i = 0; i < 120; i++) usleep(500000);",
    "deadline": MONOTONIC_DEADLINE + "clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL);",
    "poll": "poll(NULL, 0, 60000);",
    "select": "select(0, NULL, NULL, NULL, &(struct timeval){60, 0});",
    "epoll": "epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 60000);",
    "condition": REALTIME_DEADLINE + "static pthread_cond_t c; static pthread_mutex_t m;"
    "pthread_mutex_lock(&m); while (!pthread_cond_timedwait(&c, &m, &t)); pthread_mutex_unlock(&m);",
    "c11": REALTIME_DEADLINE + "static cnd_t c; static mtx_t m;"
    "mtx_lock(&m); while (cnd_timedwait(&c, &m, &t) != thrd_timedout); mtx_unlock(&m);",
    "semaphore": REALTIME_DEADLINE + "sem_t s; sem_init(&s, 0, 0); sem_timedwait(&s, &t);",
    "timerfd": "int fd = timerfd_create(CLOCK_MONOTONIC, 0); uint64_t n;"
    "timerfd_settime(fd, 0, &(struct itimerspec){.it_value = {60, 0}}, NULL); read(fd, &n, 8);",
    "socket": "int s[2]; struct timeval t = {60, 0}; socketpair(AF_UNIX, SOCK_STREAM, 0, s);"
    "setsockopt(s[0], SOL_SOCKET, SO_RCVTIMEO, &t, sizeof t); recv(s[0], &t, 1, 0);",
    "epoll2": "epoll_pwait2(epoll_create1(0), &(struct epoll_event){0}, 1, &(struct timespec){60, 0}, NULL);",
    "lock": REALTIME_DEADLINE + "pthread_mutex_t m = PTHREAD_MUTEX_INITIALIZER;"
    "pthread_mutex_lock(&m); pthread_mutex_timedlock(&m, &t);",
    "fortified": "int s[2]; struct timeval t = {60, 0}; socketpair(AF_UNIX, SOCK_STREAM, 0, s);"
    "ssize_t __recv_chk(int, void *, size_t, size_t, int);"
    "setsockopt(s[0], SOL_SOCKET, SO_RCVTIMEO, &t, sizeof t); __recv_chk(s[0], &t, 1, sizeof t, 0);",
    "program": 'system("sleep 60");',
    "child": "int p = fork(); if (!p) { for (int i = 0; i < 300; i++) usleep(200000); _exit(0); } waitpid(p, NULL, 0);",
    "child_alarm": "int p = fork(); if (!p) { sigset_t s; sigfillset(&s); alarm(60); sigwait(&s, &p); _exit(0); }"
    "waitpid(p, NULL, 0);",
    "alarm": "sigset_t s; int n; sigemptyset(&s); sigaddset(&s, SIGALRM); alarm(60); sigwait(&s, &n);",
}
BLOCK_SIGALRM = "{ sigset_t s; sigemptyset(&s); sigaddset(&s, SIGALRM); pthread_sigmask(SIG_BLOCK, &s, NULL); }"


def test_virtual_clock_advances_every_kind_of_wait_concurrently(repo):
    """Each thread deletes its own node after nine waits, and only if the wall clock has advanced by nine minutes."""
    source = ""
    thread_starts = ""
    for name, wait in ONE_MINUTE_WAITS.items():
        source += (
            f"void *wait_with_{name}(void *unused) {{ time_t start_time = time(NULL);"
            f"for (int tick = 0; tick < 9; tick++) {{ {wait} }}"
            f"if (labs(time(NULL) - start_time - 540) < 20) {format_forget_call(name)} return unused; }}\n"
        )
        thread_starts += f"pthread_create(&(pthread_t){{0}}, NULL, wait_with_{name}, NULL);"
    add_libc_source(repo, source)
    add_snapshot_nodes(repo, *(make_memory_node(name, f"Waiting by {name}.") for name in ONE_MINUTE_WAITS))
    repo.insert_at_boot(BLOCK_SIGALRM + thread_starts)
    result = repo.run_gate()
    assert get_finding_codes(result) == {"forget.unexpected"}
    outermost_frames = {name: node.stack[-1] for name, node in get_lost_nodes(result).items()}
    assert outermost_frames == {name: f"wait_with_{name}" for name in ONE_MINUTE_WAITS}
    assert next(boot for boot in result.boots if boot.name == "snapshot").window_seconds >= 600


def test_gate_passes_write_concurrent_with_memory_dump(repo):
    """Another thread writes a node immediately after each save that the gate makes to dump the store."""
    store_call = 'mem_store(EL_STR("Late."), EL_STR("Memory"), EL_STR("note"), EL_STR(""));'
    writer = f"void *write_node(void *unused) {{ {store_call} return unused; }}"
    run_writer = "pthread_t t; pthread_create(&t, NULL, write_node, NULL); pthread_join(t, NULL);"
    add_libc_source(repo, f"{writer} void on_dump(void) {{ {run_writer} }}")
    hook = 'unlock_store(0); void on_dump(void); if (strstr(EL_CSTR(path), "/gate-")) on_dump(); return saved;'
    repo.replace_text(SNAPSHOT_C, "return unlock_store(saved);", hook)
    assert_passes(repo.run_gate())


def test_virtual_clock_is_shared_with_forked_child(repo):
    add_libc_source(repo)
    repo.insert_at_boot(
        f"if (!fork()) {{ sleep(300); {ONE_MINUTE_WAITS['condition']} {format_forget_call(SELF_ID)} _exit(0); }}"
    )
    assert get_lost_nodes(repo.run_gate()).keys() == {SELF_ID}


def test_window_setting_extends_run_to_later_heartbeats(repo):
    insert_in_heartbeat(repo, f"if (beat == 100) {format_forget_call(SELF_ID)}")
    assert_passes(repo.run_gate())
    add_boot_settings(repo, 'window = "2h"')
    assert get_lost_nodes(repo.run_gate()).keys() == {SELF_ID}


@pytest.mark.parametrize(
    ("wait", "expected_reason"),
    [
        ("for (volatile int spin = 1; spin;);", "never idle"),
        ("syscall(SYS_nanosleep, &(struct timespec){60, 0}, NULL);", "real time"),
        ('system("LD_PRELOAD= sleep 60");', "child process"),
    ],
)
def test_gate_is_inconclusive_for_wait_that_cannot_be_skipped(repo, wait, expected_reason):
    add_boot_settings(repo, "timeout = 1.5")
    add_libc_source(repo)
    # Wait only in genesis with EG_DIAG, since each boot that waits takes its whole timeout.
    repo.replace_text(SOUL_PATH, "sleep_ms(60000);", f'if (boot_count == 1 && getenv("EG_DIAG")) {wait} sleep(60);')
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"boot.window"})
    assert expected_reason in filter_findings(result, "boot.window")[0].message


def test_tick_setting_reaches_daily_job_in_fast_loop(repo):
    tick = "usleep(1000); for (volatile int work = 0; work < 20000; work++);"
    daily_job = (
        "static time_t start_time; start_time = start_time ?: time(NULL);"
        f"if (time(NULL) - start_time > 86400) {format_forget_call(SELF_ID)}"
    )
    add_boot_settings(repo, 'window = "25h"\ntick = "30s"')
    add_libc_source(repo)
    repo.replace_text(SOUL_PATH, "sleep_ms(60000);", f"{{ {tick} {daily_job} continue; }}")
    result = repo.run_gate()
    assert get_lost_nodes(result).keys() == {SELF_ID}
    assert any("coalesced to 30 s" in line for line in result.scope)


def test_gate_suggests_tick_setting_for_loop_too_slow_for_window(repo, monkeypatch):
    monkeypatch.setattr("verify.runner.virtual_clock._MIN_PROBE_TIMEOUT_SECONDS", 0)
    tick = "usleep(1000); for (volatile int work = 0; work < 100000; work++);"
    loop_body = f'if (boot_count == 1 && getenv("EG_DIAG")) {{ {tick} continue; }} sleep(3600);'
    add_boot_settings(repo, 'timeout = 1.5\nwindow = "2h"')
    add_libc_source(repo)
    repo.replace_text(SOUL_PATH, "sleep_ms(60000);", loop_body)
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"boot.window"})
    assert 'tick = "30s"' in filter_findings(result, "boot.window")[0].remedy


@pytest.mark.parametrize(("ticks_per_save", "expected_codes"), [(900, set()), (10**6, {"store.write_lost"})])
def test_gate_runs_every_tick_for_save_scheduled_by_tick_count(repo, ticks_per_save, expected_codes):
    repo.replace_text(SOUL_PATH, SHUTDOWN_HOOK_STATEMENT, "")
    repo.replace_text(SOUL_PATH, "if (!mem_save()) {\n    return error", "if (0) {\n    return error")
    loop_body = f"static int ticks; sleep_ms(200); if (++ticks % {ticks_per_save} == 0) mem_save(); continue;"
    repo.replace_text(SOUL_PATH, "sleep_ms(60000);", loop_body)
    repo.append_text(
        CONTRACT_PATH,
        '[[scenario]]\nname = "a"\n[[scenario.step]]\nrequest = "POST /api/neuron/memory"\njson = { content = "A" }',
    )
    assert get_finding_codes(repo.run_gate()) == expected_codes
