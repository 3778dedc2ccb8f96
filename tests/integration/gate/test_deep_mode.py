"""`--deep` injects faults, and runs the soul over long periods, on a large store and under sanitizers."""

import re

import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, SoulRepo, get_finding_codes
from support.soul_variants import (
    SNAPSHOT_C,
    SYSTEM_C,
    add_example_scenarios,
    add_libc_source,
    assert_passes,
    filter_findings,
    format_forget_by_label_call,
    get_lost_nodes,
    insert_in_heartbeat,
    remove_snapshot,
)

FAULT_SCENARIO_TEMPLATE = """
[[services.stub]]
port = 7771

[[scenario]]
name = "injected faults"
store = "miniature"
step = [
  { request = "POST /api/neuron/memory", json = { content = "Kept." }, save = { id = "id" } },
  { request = "POST /api/sessions", json = { title = "Lost." }, status = 500, fail = { call = "write", file = "FILE", error = "ENOSPC" } },
  { request = "POST /api/neuron/memory/forget", json = { id = "{id}" }, forget = [{ ids = ["{id}"] }], kill = { call = "rename" } },
  { restart = true, fail = { call = "read", error = "EIO", lasting = true } },
  { restart = true, outage = { service = "127.0.0.1:7771", kind = "hang" }, clock = "2032-02-29" },
  { pass_time = "3d", tick = "1h", kill = true },
  { restart = true, clock = "-1y", request = "GET /api/neuron/memory/{id}", contains = "Kept." },
]
"""  # noqa: E501


def run_reduced_deep_gate(repo):
    """Run `--deep` with no snapshot, and explore only the write routes."""
    remove_snapshot(repo)
    repo.append_text(CONTRACT_PATH, '[explore]\nskip = ["GET /*", "PUT /*", "DELETE /*", "POST /*/*/*/*"]')
    return repo.run_gate(deep=True)


def get_lost_labels(result, code, trigger):
    """Return the node labels of the findings with `code` whose message contains `trigger`."""
    findings = [finding for finding in filter_findings(result, code) if trigger in finding.message]
    return {node.label for finding in findings for node in finding.nodes}


def extract_replay_scenario(finding):
    return finding.remedy[finding.remedy.index("[[scenario]]") :]


def assert_reports_ignored_fsync(result):
    findings = filter_findings(result, "store.fsync_ignored")
    assert findings
    for finding in findings:
        assert finding.hazard
        assert "fsync" in finding.names


def test_deep_mode_passes_example_in_every_kind_of_trial(tmp_path):
    result = SoulRepo(tmp_path / "repo", full_size=True).run_gate(deep=True, strict=True)
    assert_passes(result)
    boot_names = "\n".join(boot.name for boot in result.boots)
    for call in ("open", "read", "write", "fsync", "close", "rename"):
        assert re.search(
            f"(?m)^E[A-Z]+ persistently at {call} 1 of snapshot.json.* the boot .*, next boot$", boot_names
        )
    for expected_text in (
        "once at rename",
        "in the shutdown",
        "kill at the reply",
        "(hang) at engram",
        "(half) at embedder",
        "generations, restart 12",
        "damaged store",
        "genesis, sanitized",
    ):
        assert expected_text in boot_names
    assert max(boot.nodes_before for boot in result.boots) > 65_536
    assert max(boot.window_seconds for boot in result.boots) > 367 * 86400
    scope = "\n".join(result.scope)
    assert re.search(r"file calls failed at \d\d+ injection points", scope)
    assert "Not triggered" not in scope


def test_deep_mode_reports_unlocked_in_place_save_and_ignored_load_failure(repo):
    repo.replace_text(
        SNAPSHOT_C,
        "bool saved = write_atomically(EL_CSTR(path), snapshot.text);",
        'FILE *file = fopen(EL_CSTR(path), "w"); bool saved = fputs(snapshot.text, file) >= 0 && !fclose(file);',
    )
    repo.replace_text(SOUL_PATH, "if (locked == 0)", "if (0)")
    repo.replace_text(SOUL_PATH, "&& !engram_load(snapshot_path)", "&& !engram_load(snapshot_path) && 0")
    result = run_reduced_deep_gate(repo)
    assert {"store.torn_save", "store.disk_fault", "store.overwrites_damaged"} <= get_finding_codes(result)
    assert "soul:self" in get_lost_labels(result, "store.torn_save", "SIGKILL at")
    assert filter_findings(result, "store.second_instance") or filter_findings(result, "store.lost_concurrent_write")
    assert filter_findings(result, "store.no_fsync")[0].hazard


def test_deep_mode_finds_unchecked_save_and_its_replay_blocks_until_fixed(repo):
    repo.replace_text(
        SOUL_PATH, "  if (!mem_save()) {\n    return error_reply", "  if (!mem_save() && 0) {\n    return error_reply"
    )
    repo.replace_text(SYSTEM_C, "&& !fsync(descriptor);\n    if (file", "&& (fsync(descriptor), 1);\n    if (file")
    result = run_reduced_deep_gate(repo)
    assert get_finding_codes(result) == {"store.write_lost"}
    lost_writes = filter_findings(result, "store.write_lost")
    finding = next(lost_write for lost_write in lost_writes if "POST /api/neuron/memory " in lost_write.message)
    assert re.search(r"\w+ \d of snapshot.json.\* failed with E[A-Z]+, persistently, in engram_save <", finding.message)
    assert {"mem_save", "route_memory_create"} <= set(finding.functions)
    assert_reports_ignored_fsync(result)

    repo.append_text(CONTRACT_PATH, extract_replay_scenario(finding))
    assert get_finding_codes(repo.run_gate()) == {"store.write_lost"}
    repo.replace_text(SOUL_PATH, "!mem_save() && 0", "!mem_save()")
    assert_passes(repo.run_gate())


def test_deep_mode_finds_defects_that_need_time_boots_size_outage_or_sanitizer(repo):
    add_example_scenarios(repo, "a write is read back")
    add_libc_source(
        repo,
        "el_val_t use_after_free(void) { char *volatile text = calloc(8, 1); free(text); return text[1]; }"
        "el_val_t overflow_int(void) { volatile int value = 2147483647; return value = value + 1; }"
        "int is_leap_day_at_three(void) { struct tm t; gmtime_r(&(time_t){time(0)}, &t);"
        " return t.tm_mon == 1 && t.tm_mday == 29 && t.tm_hour == 3; }",
    )
    repo.append_text(CONTRACT_PATH, '[[services.stub]]\nport = 7771\njson = { peers = ["a"] }')
    peers_reply = 'http_post_json(EL_STR("http://127.0.0.1:7771/peers"), EL_STR("{}"))'
    self_node = 'json_array_get(engram_find_by_label_json(EL_STR("soul:self"), 1), 0)'
    creation_time = f'str_to_int(json_get({self_node}, EL_STR("created_at")))'
    repo.insert_at_boot(
        f"""overflow_int(); if (getenv("ASAN_OPTIONS") && boot_count == 2) use_after_free();
        if (engram_node_count() > 65536) {format_forget_by_label_call("entry-grown-7000")}
        if (boot_count == 14) {format_forget_by_label_call("soul:purpose")}
        if (str_contains({peers_reply}, EL_STR("[]"))) {format_forget_by_label_call("soul:self")}
        if ({creation_time} > time_now() + 86400000) {format_forget_by_label_call("tides")}"""
    )
    insert_in_heartbeat(repo, f"if (beat == 24 * 60) {format_forget_by_label_call('soul:nature')}")
    insert_in_heartbeat(repo, f"if (beat == 7 * 24 * 60) {format_forget_by_label_call('soul:value:care')}")
    insert_in_heartbeat(repo, f"if (is_leap_day_at_three()) {format_forget_by_label_call('soul:value:honesty')}")
    repo.replace_text(SOUL_PATH, "if (locked == 0)", "if (0)")
    result = run_reduced_deep_gate(repo)
    assert get_finding_codes(result) == {"forget.unexpected", "store.large", "boot.memory_error"}
    expected_labels_by_trigger = {
        "Within 25 hours": {"soul:nature"},
        "As the calendar runs on": {"soul:value:care", "soul:value:honesty"},
        "Over many boots": {"soul:purpose"},
        "127.0.0.1:7771 answered with empty lists": {"soul:self"},
        "After the clock stepped back": {"tides"},
    }
    for trigger, expected_labels in expected_labels_by_trigger.items():
        assert get_lost_labels(result, "forget.unexpected", trigger) >= expected_labels
    assert [node.label for node in get_lost_nodes(result, "store.large").values()] == ["entry-grown-7000"]
    assert filter_findings(result, "boot.memory_error")[0].functions[0] == "use_after_free"
    assert filter_findings(result, "boot.undefined_behaviour")[0].hazard


@pytest.mark.parametrize(
    ("file_glob", "expected_codes"), [("snapshot.*", set()), ("journal", {"witness.fault_not_met"})]
)
def test_scenario_injects_each_declared_fault_and_reports_untriggered_one(repo, file_glob, expected_codes):
    repo.insert_at_boot('http_post_json(EL_STR("http://127.0.0.1:7771/"), EL_STR("{}"));')
    scenario = FAULT_SCENARIO_TEMPLATE.replace("FILE", file_glob)
    if expected_codes:  # no write fails, so the request succeeds
        scenario = scenario.replace("status = 500, ", "")
    remove_snapshot(repo)
    repo.append_text(CONTRACT_PATH, scenario)
    result = repo.run_gate()
    assert get_finding_codes(result) == expected_codes
    assert [boot.ending for boot in result.boots if "injected faults" in boot.name] == [
        "was killed by SIGKILL",
        "exited with status 1",
        "was killed by SIGKILL",
        "exited with status 0",
        "exited with status 0",
    ]
