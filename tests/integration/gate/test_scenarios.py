"""Each of the example's scenarios, which pass in test_example.py, fails on the defect that it targets."""

from support.soul_repo import SOUL_PATH, get_deciding_findings, get_finding_codes
from support.soul_variants import SELF_ID, STORE_C, add_example_scenarios, get_lost_nodes

NAME_PREFIX_LENGTH = 16  # enough to distinguish the example's scenarios


def get_scenario_failures(result):
    """Return the code and the scenario name prefix of each deciding finding whose message quotes a name."""
    findings = [finding for finding in get_deciding_findings(result) if "'" in finding.message]
    return {(finding.code, finding.message.split("'")[1][:NAME_PREFIX_LENGTH]) for finding in findings}


def test_example_scenarios_each_detect_their_defect(repo):
    add_example_scenarios(repo, "a write", "different", "a record", "an update", "a protected")
    repo.replace_text(SOUL_PATH, "(mem_is_remote() || engram_save(snapshot_path))", "1")
    repo.replace_text(SOUL_PATH, 'str_to_int(url_param(target, EL_STR("offset")))', "0")
    repo.replace_text(SOUL_PATH, "saved_reply(mem_store(value,", "saved_reply(mem_store(str_slice(value, 0, 20),")
    repo.replace_text(SOUL_PATH, "  return saved_reply(new_id);", "  mem_forget(id); return saved_reply(new_id);")
    repo.replace_text(SOUL_PATH, "if (mem_is_protected(node))", "if (0)")
    result = repo.run_gate()
    assert get_scenario_failures(result) == {
        ("route.status", "a write is read "),
        ("route.contains", "a write is read "),
        ("route.contains", "different querie"),
        ("route.equals", "a record written"),
        ("store.not_kept", "an update keeps "),
        ("route.not_refused", "a protected node"),
        ("store.not_kept", "a protected node"),
    }
    assert "route_memory_forget" in get_lost_nodes(result, "forget.unexpected")[SELF_ID].stack
    assert not any("heartbeat" in finding.functions for finding in result.findings)


def test_example_scenarios_detect_constant_search_results_and_overbroad_delete(repo):
    add_example_scenarios(repo, "different", "deleting a session")
    repo.replace_text(
        SOUL_PATH, "engram_recall_json(query, 50)", 'engram_recall_json(EL_STR("lighthouse logbook"), 50)'
    )
    repo.replace_text(SOUL_PATH, 'key = el_str_concat(EL_STR("session:"), session_id);', 'key = EL_STR("session:");')
    repo.replace_text(
        SOUL_PATH, 'if (str_eq(json_get(hit, EL_STR("label")), key))', 'if (mem_is_type(hit, EL_STR("Conversation")))'
    )
    repo.replace_text(SOUL_PATH, "        engram_strengthen(id);", "")
    result = repo.run_gate()
    assert ("route.same_answer", "different querie") in get_scenario_failures(result)
    assert any("session_delete" in node.stack for node in get_lost_nodes(result, "forget.unexpected").values())


def test_example_scenario_detects_content_freed_with_request_arena(repo):
    add_example_scenarios(repo, "a write")
    corrupt_content = 'if (strstr(json, "flowerpot")) json = with_member(json, "content", "\\"\\xdd\\xdd\\"");'
    repo.replace_text(STORE_C, "    add_node(copy_text(json));", f"{corrupt_content} add_node(copy_text(json));")
    assert get_finding_codes(repo.run_gate()) == {"store.changed", "route.contains"}
