"""A soul must start, answer its routes and stop, however it is implemented."""

import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_deciding_findings, get_finding_codes
from support.soul_variants import (
    SELF_ID,
    SERVER_C,
    SHUTDOWN_HOOK_STATEMENT,
    STORE_C,
    add_boot_settings,
    add_libc_source,
    assert_passes,
    filter_findings,
    remove_snapshot,
)

NOT_FOUND_REPLY = 'error_reply(404, EL_STR("no such route"))'


def list_route_failures(result):
    """Return the code and the route of each deciding finding."""
    return [(finding.code, *finding.names) for finding in get_deciding_findings(result)]


def test_gate_distinguishes_crash_early_exit_and_failed_shutdown(repo):
    """Each initial store triggers a different failure."""
    add_libc_source(repo)
    repo.insert_at_boot(
        f'if (mem_exists(engram_get_node_json(EL_STR("{SELF_ID}")))) raise(SIGSEGV);'
        'if (boot_count == 1 && !getenv("EG_DIAG")) exit(0);'
    )
    repo.replace_text(SOUL_PATH, "exit_program(!mem_save());", "exit_program(boot_count == 2 ? 7 : 0);")
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("block", {"boot.crashed", "boot.exited", "boot.shutdown"})
    assert "SIGSEGV" in filter_findings(result, "boot.crashed")[0].message
    assert filter_findings(result, "boot.exited")[0].boots == ("genesis, production",)
    assert "status 7" in filter_findings(result, "boot.shutdown")[0].message


def test_gate_reports_soul_that_never_listens_or_ignores_sigterm(repo):
    add_boot_settings(repo, "timeout = 1.5")
    add_libc_source(repo)
    repo.replace_text(
        SOUL_PATH, SHUTDOWN_HOOK_STATEMENT, 'if (getenv("EG_DIAG")) for (;;) sleep(1); signal(SIGTERM, SIG_IGN);'
    )
    remove_snapshot(repo)
    result = repo.run_gate()
    assert get_finding_codes(result) == {"boot.not_ready", "boot.shutdown"}
    assert "never listened" in filter_findings(result, "boot.not_ready")[0].message


def test_gate_reports_genesis_that_creates_no_nodes(repo):
    repo.replace_text(SOUL_PATH, "  boot_count = mem_boot_count_inc();\n  emit_session_start_event();", "")
    repo.replace_text(CONTRACT_PATH, "ntn-genesis", "another")
    assert get_finding_codes(repo.run_gate()) == {"boot.empty_genesis"}


def test_gate_passes_daemon_with_fixed_port_default_store_path_and_shadowed_libc_names(repo):
    libc_names = ("signal", "backtrace", "ppoll", "fcntl")
    definitions = "".join(f"el_val_t {name}(el_val_t a) {{ abort(); }}" for name in libc_names)
    repo.add_declarations(
        f"{definitions} el_val_t nice(el_val_t a) {{ return 77; }} int close(int); void closefrom(int);"
    )
    repo.replace_text(
        SOUL_PATH, "  mem_open();", "for (int fd = 3; fd < 1024; fd++) close(fd); closefrom(3); mem_open();"
    )
    repo.insert_at_boot("if (nice(0) != 77) abort();")
    repo.replace_text(SOUL_PATH, 'EL_STR("7770")', 'EL_STR("8099")')
    repo.replace_text(CONTRACT_PATH, 'SOUL_ENGRAM_PATH = "{store}"\nNEURON_PORT = "{port}"', "")
    add_boot_settings(repo, "port = 8099")
    assert_passes(repo.run_gate())


def test_gate_passes_runtime_that_exits_while_holding_store_lock(repo):
    repo.replace_text(
        STORE_C, "el_val_t engram_edge_count(void) {", "el_val_t engram_edge_count(void) { lock_store(); exit(0);"
    )
    repo.replace_text(SOUL_PATH, "exit_program(!mem_save());", "mem_save(); engram_edge_count();")
    assert_passes(repo.run_gate())


def test_readiness_check_waits_through_503_and_starting_replies(repo):
    early_reply = (
        'if (stage < 2) return stage ? EL_STR("{\\"status\\":\\"starting\\"}") : error_reply(503, EL_STR("wait"));'
    )
    repo.add_declarations("volatile int stage;")
    repo.replace_text(SOUL_PATH, "  el_val_t path = url_path", f"{early_reply} el_val_t path = url_path")
    repo.replace_text(SOUL_PATH, "  awareness_loop();", "while (stage < 2) sleep_ms(100), stage++; awareness_loop();")
    assert_passes(repo.run_gate())


def test_route_check_blocks_missing_handler_despite_status_200(repo):
    repo.replace_text(
        SERVER_C, 'refuse_request(503, "no request handler")', 'refuse_request(200, "no request handler")'
    )
    repo.replace_text(SOUL_PATH, 'EL_STR("handle_request")', 'EL_STR("handle_request_v2")')
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("block", {"route.no_handler"})


@pytest.mark.parametrize(
    "unknown_path_reply", [NOT_FOUND_REPLY, 'with_text(EL_STR("{}"), EL_STR("error"), path)', 'EL_STR("{}")']
)
def test_route_check_detects_missing_route_by_reply_to_unknown_path(repo, unknown_path_reply):
    repo.replace_text(
        SOUL_PATH,
        f"{NOT_FOUND_REPLY};\n  return 0;\n}}\n\nel_val_t handle_write",
        f"{unknown_path_reply};\n}}\nel_val_t handle_write",
    )
    repo.replace_text(SOUL_PATH, '"/api/neuron/recall"', '"/api/neuron/rekall"')
    result = repo.run_gate()
    assert get_finding_codes(result) == {"route.missing"}
    missing_routes = {name for finding in filter_findings(result, "route.missing") for name in finding.names}
    assert missing_routes == {"GET /api/neuron/recall?query=honesty"}


def test_route_check_reports_each_failed_expectation_and_truncated_reply(repo):
    repo.replace_text(SOUL_PATH, "  return contact;", "  return str_slice(contact, 0, 40);")
    repo.replace_text(SOUL_PATH, "alive", "asleep")
    repo.replace_text(SOUL_PATH, "  return shown;", '  return EL_STR("[]");')
    repo.append_text(CONTRACT_PATH, '[[route]]\nrequest = "GET /api/neuron/recall?query=truth"\ncontains = "truth"')
    repo.append_text(CONTRACT_PATH, '[[route]]\nrequest = "GET /api/history"\nstatus = 201\nfields = ["x"]')
    assert set(list_route_failures(repo.run_gate())) == {
        ("route.equals", "GET /health"),
        ("route.incomplete", "GET /api/safety-contact"),
        ("route.contains", "GET /api/neuron/recall?query=truth"),
        ("route.status", "GET /api/history"),
        ("route.field", "GET /api/history"),
    }


def test_route_check_reports_routes_that_are_always_empty(repo):
    repo.replace_text(SOUL_PATH, "  return shown;", '  return EL_STR("[]");')
    repo.replace_text(SOUL_PATH, "route_history(target)", 'EL_STR("")')
    for path in ("/api/history", "/api/neuron/recall?query=truth", "/api/neuron/recall?query=xyzzy"):
        repo.append_text(CONTRACT_PATH, f'[[route]]\nrequest = "GET {path}"')
    result = repo.run_gate()
    assert list_route_failures(result) == [("route.empty", "GET /api/history")]
    hazards = filter_findings(result, "route.finds_nothing")
    reported_queries = {finding.names[0].partition("=")[2] for finding in hazards}
    assert "truth" in reported_queries
    assert "xyzzy" not in reported_queries


def test_route_check_requires_final_chunk_and_ignores_http_proxy(repo, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:1")
    repo.replace_text(SERVER_C, "Content-Length: %zu", "Transfer-Encoding: chunked")
    repo.replace_text(SERVER_C, '\\r\\n\\r\\n%s",', '\\r\\n\\r\\n%zx\\r\\n%s\\r\\n%s",')
    repo.replace_text(
        SERVER_C, 'head_only ? "" : body', 'body, head_only || strstr(body, "contact") ? "" : "0\\r\\n\\r\\n"'
    )
    assert list_route_failures(repo.run_gate()) == [("route.incomplete", "GET /api/safety-contact")]
