"""A soul whose store leaves the probed process is INCONCLUSIVE, unless a witness sees a forbidden delete call."""

import pytest

from support.soul_repo import SOUL_PATH, get_deciding_findings, get_finding_codes
from support.soul_variants import SELF_ID, add_example_scenarios, add_libc_source, format_forget_call, get_lost_nodes

# Each function returns only in the process that goes on to serve.
STARTUP_FUNCTIONS = """
static void supervise_worker(void) {
    sigset_t handled, original;
    sigemptyset(&handled);
    sigaddset(&handled, SIGTERM);
    sigaddset(&handled, SIGCHLD);
    sigprocmask(SIG_BLOCK, &handled, &original);
    for (pid_t worker; (worker = fork());) {
        int signal_number, status;
        if (worker < 0 || sigwait(&handled, &signal_number)) _exit(1);
        if (signal_number == SIGTERM) kill(worker, SIGTERM);
        waitpid(worker, &status, 0);
        if (signal_number == SIGTERM) _exit(0);
        if (WIFEXITED(status)) _exit(WEXITSTATUS(status));
    }
    sigprocmask(SIG_SETMASK, &original, NULL);
}
static void detach_process(void) {
    if (fork()) _exit(0);
}
static void detach_grandchild(void) {
    if (fork()) {
        wait(NULL);
        _exit(0);
    }
    detach_process();
}
static void execute_once(const char *path, const char *name) {
    if (getenv("IS_WORKER")) return;
    setenv("IS_WORKER", "1", 1);
    execl(path, name, "--worker", NULL);
    _exit(1);
}
"""
BEFORE_LOAD = "  mem_open();"
AFTER_LOAD = "  on_terminate("


def insert_startup_code(repo, anchor, statements):
    return add_libc_source(repo, STARTUP_FUNCTIONS).replace_text(SOUL_PATH, anchor, f"{statements}\n{anchor}")


@pytest.mark.parametrize(
    ("anchor", "statements", "expected_cause"),
    [
        pytest.param(BEFORE_LOAD, "supervise_worker();", "serves its requests", id="supervisor-before-load"),
        pytest.param(AFTER_LOAD, "supervise_worker();", "serves its requests", id="supervisor-after-load"),
        pytest.param(BEFORE_LOAD, "detach_process(); setsid(); detach_process();", "daemon", id="double-fork"),
        pytest.param(BEFORE_LOAD, "detach_grandchild();", "daemon", id="double-fork-with-wait"),
        pytest.param(BEFORE_LOAD, "execute_once(_argv[0], _argv[0]);", "its own program", id="exec-argv0"),
        pytest.param(
            BEFORE_LOAD,
            'if (!getenv("IS_WORKER")) supervise_worker(); execute_once("/proc/self/exe", _argv[0]);',
            "its own program",
            id="supervisor-exec",
        ),
    ],
)
def test_gate_is_inconclusive_when_store_leaves_probed_process(repo, anchor, statements, expected_cause):
    add_example_scenarios(repo, "deleting a session")
    result = insert_startup_code(repo, anchor, statements).run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"sandbox.cannot_run"})
    assert any(expected_cause in finding.message for finding in get_deciding_findings(result))


def test_gate_blocks_forbidden_delete_call_in_forked_worker(repo):
    insert_startup_code(repo, BEFORE_LOAD, "supervise_worker();").insert_at_boot(format_forget_call(SELF_ID))
    result = repo.run_gate()
    assert result.verdict == "block"
    assert get_lost_nodes(result).keys() == {SELF_ID}


# The soul exits with status 1 unless every call runs the shell with the given arguments and environment.
RUN_OTHER_PROGRAMS = r"""
#define REQUIRE_EXEC(call) do { \
    int status; \
    pid_t child = fork(); \
    if (!child) { call; _exit(1); } \
    if (waitpid(child, &status, 0) != child || WEXITSTATUS(status) != 7) _exit(1); \
} while (0)
char *shell_argv[] = {"sh", "-c", "exit $STATUS", NULL};
char *shell_envp[] = {"STATUS=7", NULL};
REQUIRE_EXEC(execle("/bin/sh", "sh", "-c", "exit $STATUS", NULL, shell_envp));
setenv("STATUS", "7", 1);
REQUIRE_EXEC(execl("/bin/sh", "sh", "-c", "exit $STATUS", NULL));
REQUIRE_EXEC(execlp("sh", "sh", "-c", "exit $STATUS", NULL));
REQUIRE_EXEC(execv("/bin/sh", shell_argv));
REQUIRE_EXEC(execvp("sh", shell_argv));
if (WEXITSTATUS(system("exit 7")) != 7 || WEXITSTATUS(pclose(popen("exit 7", "r"))) != 7) _exit(1);
"""
OWN_EXEC_FUNCTIONS = """
int execve(const char *path, char *const argv[], char *const envp[]) { return 42; }
int execvpe(const char *file, char *const argv[], char *const envp[]) { return 43; }
"""


@pytest.mark.parametrize(
    ("definitions", "statements"),
    [
        pytest.param("", 'REQUIRE_EXEC(execve("/bin/sh", shell_argv, shell_envp));', id="libc"),
        pytest.param(
            OWN_EXEC_FUNCTIONS,
            'if (execve("soul", shell_argv, shell_envp) + execvpe("soul", shell_argv, shell_envp) != 85) _exit(1);',
            id="own-definitions",
        ),
    ],
)
def test_gate_passes_soul_that_executes_other_programs(repo, definitions, statements):
    add_libc_source(repo, definitions)
    result = repo.replace_text(SOUL_PATH, BEFORE_LOAD, f"{RUN_OTHER_PROGRAMS}{statements}\n{BEFORE_LOAD}").run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("pass", set()), get_deciding_findings(result)
