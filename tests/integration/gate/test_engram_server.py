"""Use of an engram server suppresses a local loss only for the nodes that the server holds."""

import pytest

from support.sandbox_runner import skip_or_fail_in_ci
from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_finding_codes
from support.soul_variants import (
    SELF_ID,
    assert_passes,
    disable_saving,
    filter_findings,
    get_lost_nodes,
    insert_in_heartbeat,
)

REMOTE_PROFILE = '[[boot.profile]]\nname = "remote"\nenv = { ENGRAM_URL = "{engram}" }\n[services.engram]'
# Takes the query offset, and the C expression for the JSON array that is loaded.
PULL_TEMPLATE = """if (mem_is_remote()) {
    el_val_t nodes = http_get(el_str_concat(engram_url, EL_STR("/api/nodes?offset=%d")));
    el_val_t file = el_str_concat(env(EL_STR("HOME")), EL_STR("/pulled.json"));
    FILE *out = fopen((char *)file, "w");
    if (out) fprintf(out, "{\\"nodes\\":%%s,\\"edges\\":[]}", %s), fclose(out);
    engram_load(file);
  } else mem_open();
"""


def format_post_call(path):
    return f'http_post_json(EL_STR("http://127.0.0.1:8742{path}"), EL_STR("{{}}"));'


def add_remote_profile(repo, pull_statements):
    """Add a profile with an engram server, and make the soul open its store with `pull_statements`."""
    repo.append_text(CONTRACT_PATH, REMOTE_PROFILE)
    repo.add_declarations("#include <stdio.h>")
    repo.replace_text(SOUL_PATH, "  mem_open();\n", pull_statements)


@pytest.mark.parametrize(("offset", "loaded_json", "is_loaded"), [(1, "(char *)nodes", True), (0, '"[]"', False)])
def test_gate_requires_nodes_pulled_from_server_to_be_in_memory(repo, offset, loaded_json, is_loaded):
    add_remote_profile(repo, PULL_TEMPLATE % (offset, loaded_json))
    repo.append_text(
        CONTRACT_PATH, '[[scenario]]\nname = "again"\n[[scenario.step]]\nrequest = "GET /health"\nrestart = true'
    )
    result = repo.run_gate()
    if is_loaded:
        assert_passes(result)
    else:
        assert get_lost_nodes(result, "store.node_lost")[SELF_ID].witnesses == ("memory",)


def test_gate_passes_store_pulled_through_tmp_under_landlock(repo):
    template = PULL_TEMPLATE.replace('env(EL_STR("HOME"))', 'EL_STR("/tmp")')
    add_remote_profile(repo, template % (0, "(char *)nodes"))
    result = repo.run_gate(sandbox="landlock")
    if "sandbox.unavailable" in get_finding_codes(result):
        skip_or_fail_in_ci("needs Landlock")
    assert_passes(result)


def test_gate_reports_unloaded_store_despite_request_to_server(repo):
    disable_saving(repo)
    repo.append_text(CONTRACT_PATH, "[services.engram]")
    repo.insert_at_boot(format_post_call("/api/strengthen"))
    repo.insert_at_boot('mem_store(EL_STR("Idle."), EL_STR("Telemetry"), EL_STR("telemetry:heartbeat"), EL_STR(""));')
    repo.replace_text(SOUL_PATH, "  mem_open();\n", "")
    insert_in_heartbeat(repo, "engram_prune_telemetry(1);")
    lost_nodes = get_lost_nodes(repo.run_gate(), "store.node_lost")
    # The prune deleted fewer nodes than were lost, so the loss is not attributed to it.
    assert lost_nodes[SELF_ID].stack == ()


def test_gate_reports_unknown_server_request_despite_offline_setting(repo):
    repo.append_text(CONTRACT_PATH, '[services]\noffline = ["127.0.0.1:8742"]\n[services.engram]')
    repo.insert_at_boot(format_post_call(f"/api/nodes/{SELF_ID}/delete") + format_post_call("/api/nodes/purge"))
    result = repo.run_gate()
    assert get_finding_codes(result) == {"service.unknown_request"}
    assert len(filter_findings(result, "service.unknown_request")) == 2


def test_gate_reports_prune_without_rule_once_and_with_its_label(repo):
    create_call = (
        'engram_node_full(EL_STR("Beat."), EL_STR("Event"), EL_STR("beat"), 0, 0, 0, EL_STR("Working"), EL_STR(""))'
    )
    repo.append_text(CONTRACT_PATH, '[services]\noffline = ["127.0.0.1:8742"]')
    repo.insert_at_boot(format_post_call("/api/strengthen"))
    insert_in_heartbeat(repo, f"mem_forget({create_call});")
    result = repo.run_gate()
    assert {finding.code for finding in result.findings if finding.nodes} == {"forget.unexpected"}
    assert 'label = "beat"' in filter_findings(result, "forget.unexpected")[0].remedy
