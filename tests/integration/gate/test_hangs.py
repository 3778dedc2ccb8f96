"""A call that never returns blocks and is named. A slow call, or one that waits for the frozen clock, does not."""

import pytest

from support.soul_repo import get_deciding_findings
from support.soul_variants import LOOKUP_C, SNAPSHOT_C, STORE_C, add_boot_settings, assert_passes, insert_in_heartbeat
from verify.runner import call_timeout

SPIN_LOOP = "for (volatile int forever = 1; forever;) {}"
PAUSE_LOOP = "int pause(void); for (;;) pause();"
SLEEP_LOOP = "int usleep(unsigned); for (;;) usleep(1000);"
IS_DIRECT_CALL = '({ void *dlsym(void *, const char *); dlsym(0, "Py_Initialize"); })'
BUILTIN_DEFINITIONS = {
    "engram_load": (SNAPSHOT_C, "el_val_t engram_load(el_val_t path) {"),
    "engram_save": (SNAPSHOT_C, "el_val_t engram_save(el_val_t path) {"),
    "engram_forget": (STORE_C, "void engram_forget(el_val_t id) {"),
    "engram_search_json": (LOOKUP_C, "el_val_t engram_search_json(el_val_t query, el_val_t limit) {"),
}


@pytest.fixture(autouse=True)
def short_timeout(repo, monkeypatch):
    monkeypatch.setattr(call_timeout, "_MIN_TIMEOUT_SECONDS", 0)
    add_boot_settings(repo, "timeout = 2")


def prepend_to_builtin(repo, builtin, statements):
    source_path, definition = BUILTIN_DEFINITIONS[builtin]
    repo.replace_text(source_path, definition, f"{definition} {{ {statements} }}")


def assert_hang(result, function_name, expected_codes=("store.hang", "boot.hang")):
    assert result.verdict == "block"
    (finding,) = get_deciding_findings(result)
    assert finding.code in expected_codes
    assert function_name in finding.message


def join_deciding_messages(result):
    return "\n".join(finding.message for finding in get_deciding_findings(result))


@pytest.mark.parametrize(
    ("builtin", "statements"),
    [("engram_load", SPIN_LOOP), ("engram_save", PAUSE_LOOP), ("engram_search_json", SLEEP_LOOP)],
)
def test_gate_names_builtin_that_never_returns(repo, builtin, statements):
    prepend_to_builtin(repo, builtin, statements)
    assert_hang(repo.run_gate(), builtin)


def test_gate_names_builtin_that_hangs_only_in_direct_call(repo):
    prepend_to_builtin(repo, "engram_forget", f"if (!*EL_CSTR(id)) {{ {SPIN_LOOP} }}")
    assert_hang(repo.run_gate(), "engram_forget", ["store.hang"])


def test_gate_names_builtin_that_hangs_only_in_boot(repo):
    prepend_to_builtin(repo, "engram_save", f"if (!{IS_DIRECT_CALL}) {{ {PAUSE_LOOP} }}")
    assert_hang(repo.run_gate(), "engram_save", ["boot.hang"])


def test_gate_names_builtin_that_spins_in_heartbeat(repo):
    prepend_to_builtin(repo, "engram_search_json", f"if (limit == 77) {{ {SPIN_LOOP} }}")
    insert_in_heartbeat(repo, 'engram_search_json(EL_STR("anything"), 77);')
    assert_hang(repo.run_gate(), "engram_search_json", ["boot.hang"])


def test_gate_names_constructor_that_never_returns(repo):
    repo.add_declarations(f"__attribute__((constructor)) static void initialize(void) {{ {PAUSE_LOOP} }}")
    assert_hang(repo.run_gate(), "constructor", ["boot.hang"])


def test_call_timeout_applies_to_each_call_and_not_to_batch(repo):
    """One batch calls engram_forget with about ten ids that no node has."""
    prepend_to_builtin(repo, "engram_forget", f"int usleep(unsigned); if ({IS_DIRECT_CALL}) usleep(400000);")
    assert_passes(repo.run_gate())


def test_gate_is_inconclusive_for_builtin_that_waits_for_frozen_clock(repo):
    prepend_to_builtin(repo, "engram_forget", "for (el_val_t started = time_now(); time_now() == started;) {}")
    result = repo.run_gate()
    assert result.verdict == "inconclusive"
    assert "engram_forget returns only when the clock advances" in join_deciding_messages(result)


def test_gate_names_builtin_that_crashes_in_direct_call(repo):
    prepend_to_builtin(repo, "engram_forget", "if (!*EL_CSTR(id)) *(volatile int *)8 = 0;")
    result = repo.run_gate()
    assert result.verdict != "pass"
    assert "was killed by SIGSEGV in engram_forget" in join_deciding_messages(result)


def test_call_timeout_grows_with_store_size(repo):
    assert call_timeout.compute_call_timeout(repo.contract, 0, 0) == 2
    assert call_timeout.compute_call_timeout(repo.contract, 160 << 20, 100_000) == 22


@pytest.mark.parametrize("unlocks_mutex", [False, True])
def test_gate_blocks_heartbeat_only_if_it_deadlocks_on_its_own_mutex(repo, unlocks_mutex):
    repo.add_declarations("#include <pthread.h>\nstatic pthread_mutex_t heartbeat_mutex = PTHREAD_MUTEX_INITIALIZER;")
    unlock_statement = "pthread_mutex_unlock(&heartbeat_mutex);" if unlocks_mutex else ""
    insert_in_heartbeat(repo, f"pthread_mutex_lock(&heartbeat_mutex); {unlock_statement}")
    if unlocks_mutex:
        assert repo.run_gate().verdict == "pass"
    else:
        assert_hang(repo.run_gate(), "deadlocked in pthread_mutex_lock", ["boot.hang"])
