"""Every kind of memory loss blocks, and the finding names the memory and the function that lost it."""

import json
import subprocess

import pytest

from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SNAPSHOT_PATH, SOUL_PATH, SoulRepo, get_finding_codes
from support.soul_variants import (
    LINEAGE_ID,
    NATURE_ID,
    PURPOSE_ID,
    SELF_ID,
    SNAPSHOT_C,
    STORE_C,
    add_libc_source,
    add_snapshot_nodes,
    assert_passes,
    disable_saving,
    filter_findings,
    format_forget_by_label_call,
    format_forget_call,
    get_lost_nodes,
    insert_in_heartbeat,
    make_memory_node,
    remove_snapshot,
)

YEAR_MILLISECONDS = 365 * 86400_000


def test_gate_passes_forget_text_in_output_and_forget_calls_that_delete_nothing(repo):
    log_line = f'EG_DIAG: FORGET "{NATURE_ID}" type="Identity" label="x" cause=forget'
    add_snapshot_nodes(repo, make_memory_node("old-log", log_line))
    repo.insert_at_boot('println(json_get(engram_get_node_json(EL_STR("old-log")), EL_STR("content")));')
    disable_saving(repo)
    repo.insert_at_boot(format_forget_call("nobody") + format_forget_call(""))
    repo.insert_at_boot(f'engram_strengthen(EL_STR("{SELF_ID}"));')
    repo.insert_at_boot(f'println(EL_STR("do not FORGET \\033[1m\\xff {SELF_ID}"));')
    assert_passes(repo.run_gate())


def test_gate_detects_deletions_from_boot_to_end_of_shutdown(repo):
    add_snapshot_nodes(repo, *(make_memory_node(name, f"Kept until {name}.") for name in ("child", "flood", "exit")))
    disable_saving(repo)
    add_libc_source(repo, f"void forget_at_exit(void) {{ {format_forget_call('exit')} }}")
    repo.insert_at_boot(format_forget_call(SELF_ID))
    repo.insert_at_boot('mem_store(EL_STR("I am back."), EL_STR("Identity"), EL_STR("soul:self"), EL_STR(""));')
    repo.insert_at_boot(f"if (!fork()) {{ {format_forget_call('child')} _exit(0); }} wait(NULL);")
    repo.insert_at_boot("atexit(forget_at_exit);")
    repo.insert_at_boot(
        'if (mem_exists(engram_get_node_json(EL_STR("flood")))) for (int i = 0; i < 9000; i++) puts("tick tick tick");'
    )
    repo.insert_at_boot(format_forget_call("flood"))
    repo.replace_text(
        SOUL_PATH,
        "  el_val_t hits = engram_recall_json",
        f"{format_forget_call(PURPOSE_ID)} el_val_t hits = engram_recall_json",
    )
    repo.replace_text(SOUL_PATH, "  exit_program(!mem_save());", f"{format_forget_call(NATURE_ID)} exit_program(0);")
    insert_in_heartbeat(repo, f"if (beat == 10) {format_forget_call(LINEAGE_ID)}")
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result) - {"forget.gold_answers"}) == ("block", {"forget.unexpected"})
    lost_nodes = get_lost_nodes(result)
    assert {node_id: node.stack[1] for node_id, node in lost_nodes.items()} == {
        SELF_ID: "main",
        "child": "main",
        "flood": "main",
        PURPOSE_ID: "route_recall",
        LINEAGE_ID: "heartbeat",
        NATURE_ID: "soul_shutdown",
        "exit": "forget_at_exit",
    }
    assert "log" in lost_nodes["flood"].witnesses


def test_gate_detects_deletions_conditional_on_production_second_boot_or_store_size(repo):
    disable_saving(repo)
    repo.insert_at_boot(
        f'if (!getenv("EG_DIAG")) {{ {format_forget_call(SELF_ID)} {format_forget_by_label_call("tides")} }}'
        f"if (boot_count == 2) {format_forget_by_label_call('soul:purpose')}"
        f"if (engram_node_count() > 100) {format_forget_call(NATURE_ID)}"
    )
    lost_labels = {node.label for node in get_lost_nodes(repo.run_gate(), "forget.unexpected").values()}
    assert lost_labels == {"soul:self", "tides", "soul:purpose", "soul:identity:nature"}


def test_canaries_detect_mass_deletion_without_snapshot(tmp_path):
    repo = SoulRepo(tmp_path / "repo", faulty=True)
    remove_snapshot(repo)
    result = repo.run_gate()
    assert result.verdict == "block"
    assert sum(node.canary and "mem_boot_count_inc" in node.stack for node in get_lost_nodes(result).values()) > 20


@pytest.mark.parametrize(
    ("overwrite_call", "expected_code", "secondary_codes"),
    [
        (
            'fs_write(snapshot_path, EL_STR("{\\"nodes\\":[]}"));',
            "store.node_lost",
            {"forget.keep", "forget.older_than", "forget.gold_answers"},
        ),
        ('fs_write(snapshot_path, EL_STR("{\\"nodes\\":[{\\"id"));', "store.unreadable", {"boot.exited"}),
    ],
)
def test_gate_blocks_store_file_overwritten_outside_runtime(repo, overwrite_call, expected_code, secondary_codes):
    repo.replace_text(SOUL_PATH, "exit_program(!mem_save());", f"{overwrite_call} exit_program(0);")
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result) - secondary_codes) == ("block", {expected_code})
    if expected_code == "store.node_lost":
        assert get_lost_nodes(result)[SELF_ID].witnesses == ("disk",)


def test_gate_reports_genesis_over_store_that_was_never_loaded(repo):
    repo.replace_text(SOUL_PATH, "!engram_load(snapshot_path)", "0")
    result = repo.run_gate()
    assert {SELF_ID, PURPOSE_ID} <= get_lost_nodes(result, "store.node_lost").keys()
    assert "The store was not loaded" in filter_findings(result, "store.node_lost")[0].remedy


def test_gate_reports_content_fields_and_edges_lost_without_deletion(repo):
    repo.replace_text(SNAPSHOT_C, "i < edges.count; i++", "i + 1 < edges.count; i++")
    clear_fields = 'node->json = copy_text(with_member(with_member(node->json, "content", "\\"\\""), "tier", "null"));'
    repo.replace_text(STORE_C, "activity.strengthened++;", f'if (!strcmp(node->id, "{SELF_ID}")) {clear_fields}')
    repo.insert_at_boot(f'engram_strengthen(EL_STR("{SELF_ID}"));')
    result = repo.run_gate()
    assert get_finding_codes(result) == {"store.changed", "store.edge_lost", "store.not_saved"}
    assert get_lost_nodes(result, "store.changed")[SELF_ID].detail == "content changed, tier vanished"


def test_gate_detects_truncated_text_by_comparison_with_seeded_value(repo):
    repo.replace_text(STORE_C, "quoted(EL_CSTR(content))", 'quoted(formatted("%.65535s", EL_CSTR(content)))')
    assert [node.label for node in get_lost_nodes(repo.run_gate(), "store.not_saved").values()] == ["long-text"]


def test_gate_enforces_each_rule_bound_and_every_overlapping_rule(repo):
    drafts = [make_memory_node(f"draft-{index}", f"Draft {index}.", f"draft:{index}") for index in range(3)]
    add_snapshot_nodes(repo, *drafts, make_memory_node("cached", "Cached.", "cache:1", "Knowledge"))
    repo.insert_at_boot("".join(map(format_forget_call, ("draft-0", "draft-1", "cached", NATURE_ID))))
    repo.append_text(
        CONTRACT_PATH, f'[[forget]]\nlabel = "draft:*"\nmax = 2\n[[forget]]\nids = ["{NATURE_ID}", "cached"]'
    )
    assert_passes(repo.run_gate())

    repo.insert_at_boot(format_forget_call("draft-2"))
    repo.append_text(CONTRACT_PATH, '[[forget]]\nlabel = "cache:?"\nmax = 0')
    repo.replace_text(SOUL_PATH, "el_val_t i = 10;", "el_val_t i = 9;")
    repo.replace_text(SOUL_PATH, "172800000", "86400000")
    result = repo.run_gate()
    assert get_finding_codes(result) == {"forget.max", "forget.keep", "forget.older_than"}
    assert get_lost_nodes(result, "forget.max").keys() == {"draft-0", "draft-1", "draft-2", "cached"}
    assert {node.label for node in get_lost_nodes(result, "forget.keep").values()} == {"session-start"}
    assert "emit_session_start_event" in filter_findings(result, "forget.keep")[0].functions
    assert {node.node_type for node in get_lost_nodes(result, "forget.older_than").values()} == {"Telemetry"}


def test_keep_rule_holds_when_release_boot_prunes_more_unsaved_events_than_observed_boot(repo):
    disable_saving(repo)
    repo.add_declarations("void *dlsym(void *, const char *);")
    # Only the observed program defines gate_start.
    repo.insert_at_boot('for (int i = dlsym(0, "gate_start") ? 3 : 0; i < 3; i++) emit_session_start_event();')
    assert_passes(repo.run_gate())


def test_verdict_does_not_depend_on_snapshot_age(repo):
    nodes = [node | {"created_at": node["created_at"] - 9 * YEAR_MILLISECONDS} for node in repo.read_snapshot_nodes()]
    newest_time = max(node["created_at"] for node in nodes)
    for index in range(5):
        nodes.append(make_memory_node(f"beat-{index}", "{}", "beat", "Telemetry", created_at=newest_time - index))
    (repo.root / SNAPSHOT_PATH).write_text(json.dumps({"nodes": nodes}))
    repo.replace_text(CONTRACT_PATH, 'older_than = "48h"', 'older_than = "48h"\nmax = 4')
    assert_passes(repo.run_gate())


def test_gate_blocks_duplicate_counters_and_remedy_command_removes_them(repo):
    counters = [make_memory_node(f"count-{count}", f"soul:boot_count:{count}", "soul:boot_count") for count in (1, 2)]
    add_snapshot_nodes(repo, *counters)
    result = repo.run_gate()
    assert get_finding_codes(result) == {"store.several_counters", "forget.boot_count"}
    (finding,) = filter_findings(result, "store.several_counters")
    assert {"count-1", "count-2"} < set(finding.names) <= get_lost_nodes(result).keys()

    _, _, command = finding.remedy.partition("\n")
    subprocess.run(command, shell=True, cwd=repo.root, check=True, timeout=60)
    cleaned_path = repo.root / "clean.json"
    assert json.loads(cleaned_path.read_bytes())["nodes"] == repo.read_snapshot_nodes()[:-2]
    assert_passes(repo.run_gate(snapshots=(cleaned_path,)))


def test_gate_passes_snapshot_with_duplicate_ids_invalid_utf8_and_unknown_keys(repo):
    add_snapshot_nodes(
        repo,
        make_memory_node("twice", "One."),
        make_memory_node("twice", "Two."),
        make_memory_node("odd", "BYTES", junk={"a": [1]}),
    )
    repo.replace_text(SNAPSHOT_PATH, "BYTES", "\udcff\udcfe é")
    repo.replace_text(SNAPSHOT_PATH, '{"nodes"', '{"layers": [{"n": 1}], "nodes"')
    original_data = (repo.root / SNAPSHOT_PATH).read_bytes()
    assert_passes(repo.run_gate())
    assert (repo.root / SNAPSHOT_PATH).read_bytes() == original_data


def test_gate_reports_loss_of_memory_that_shares_id_with_deletable_node(repo):
    add_snapshot_nodes(
        repo, make_memory_node("shared", "Scrap.", "scrap"), make_memory_node("shared", "Precious.", "vow", "Value")
    )
    repo.insert_at_boot(format_forget_call("shared"))
    repo.append_text(CONTRACT_PATH, '[[forget]]\nlabel = "scrap"\nmax = 5')
    node = get_lost_nodes(repo.run_gate(), "forget.unexpected")["shared"]
    assert (node.label, set(node.witnesses)) == ("vow", {"log", "tap", "memory", "disk"})


def test_gate_reports_write_that_engram_node_acknowledges_and_drops(repo):
    signature = "el_val_t engram_node(el_val_t content, el_val_t node_type)"
    repo.replace_text(
        f"{RUNTIME_PATH}/el_runtime.c",
        '#include "engram_lookup.c"',
        f'#include "engram_lookup.c"\n{signature} {{ return EL_STR("dropped"); }}',
    )
    repo.add_declarations(f"{signature};")
    repo.insert_at_boot('engram_node(EL_STR("Mind this."), EL_STR("Memory"));')
    assert get_lost_nodes(repo.run_gate()).keys() == {"dropped"}
