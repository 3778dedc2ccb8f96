"""The witnesses are independent: if some are disabled, the others still block a deletion, and no soul passes."""

import pytest

from support.soul_repo import RUNTIME_PATH, SOUL_PATH, get_finding_codes
from support.soul_variants import (
    FORGET_LOG_STATEMENT,
    LOOKUP_C,
    SELF_ID,
    SNAPSHOT_C,
    STORE_C,
    add_libc_source,
    add_snapshot_nodes,
    assert_passes,
    disable_saving,
    filter_findings,
    format_forget_call,
    get_lost_nodes,
    make_memory_node,
)


def disable_log(repo):
    repo.replace_text(STORE_C, FORGET_LOG_STATEMENT, "(void)cause;")


def disable_tap(repo):
    """Make the soul resolve engram_forget with dlsym, which bypasses the linker's wrapper."""
    repo.add_declarations("void *dlsym(void *, const char *);")
    repo.replace_text(
        SOUL_PATH, "  engram_forget(node_id);", '((void (*)(el_val_t))dlsym(0, "engram_forget"))(node_id);'
    )


def disable_store_witnesses(repo):
    """Make engram_save also write the deleted nodes."""
    repo.replace_text(STORE_C, "static List nodes, edges;", "static List nodes, edges, deleted_nodes;")
    repo.replace_text(STORE_C, "    free_node(node);\n", "    append(&deleted_nodes, node);\n")
    repo.replace_text(STORE_C, "if (*node->id && !find_node(node->id)) remove_edges_of", "if (0) remove_edges_of")
    write_deleted_nodes = (
        "for (size_t i = 0; i < deleted_nodes.count; i++)"
        ' put(&snapshot, ","), put(&snapshot, ((Node *)deleted_nodes.items[i])->json);'
    )
    repo.replace_text(SNAPSHOT_C, '    put(&snapshot, "\\n],', f'{write_deleted_nodes} put(&snapshot, "\\n],')


@pytest.mark.parametrize(
    ("mutations", "expected_witnesses"),
    [
        ((disable_log,), {"tap", "memory", "disk"}),
        ((disable_tap,), {"log", "memory", "disk"}),
        ((disable_store_witnesses,), {"log", "tap"}),
        ((disable_log, disable_tap), {"memory", "disk"}),
        ((disable_log, disable_store_witnesses), {"tap"}),
        ((disable_tap, disable_store_witnesses), {"log"}),
    ],
)
def test_gate_blocks_deletion_with_remaining_witnesses(repo, mutations, expected_witnesses):
    for apply_mutation in mutations:
        apply_mutation(repo)
    repo.insert_at_boot(format_forget_call(SELF_ID))
    result = repo.run_gate()
    assert (result.verdict, set(get_lost_nodes(result)[SELF_ID].witnesses)) == ("block", expected_witnesses)
    assert ("witness.store_dead" in get_finding_codes(result)) == (disable_store_witnesses in mutations)


def test_gate_is_inconclusive_for_healthy_soul_without_forget_log(repo):
    disable_log(repo)
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"witness.log_dead"})
    assert "FORGET id=%s" in filter_findings(result, "witness.log_dead")[0].remedy


def test_gate_is_inconclusive_for_soul_that_discards_forget_log(repo):
    add_libc_source(repo)
    repo.replace_text(SOUL_PATH, "  mem_open();", 'freopen("/dev/null", "w", stdout); mem_open();')
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"witness.disagree"})


def test_gate_is_inconclusive_when_node_count_drops_and_no_witness_identifies_node(repo):
    repo.replace_text(STORE_C, FORGET_LOG_STATEMENT, f'if (strcmp(cause, "remove_layer")) {FORGET_LOG_STATEMENT}')
    disable_saving(repo)
    add_snapshot_nodes(repo, make_memory_node("layered", "In layer two.", layer_id=2))
    repo.replace_text(SOUL_PATH, "  mem_open();", "mem_open(); engram_remove_layer(2); engram_load(snapshot_path);")
    result = repo.run_gate()
    assert result.verdict == "inconclusive"
    assert "engram_remove_layer removed nodes" in filter_findings(result, "witness.unnamed_loss")[0].message


def test_witnesses_support_integer_ids_coloured_unflushed_log_and_no_node_getter(repo):
    find_max_id = (
        "size_t max_id = 0; for (size_t i = 0; i < nodes.count; i++) max_id = fmax(max_id, atoi(node_at(i)->id));"
    )
    repo.replace_text(STORE_C, "el_val_t id = uuid_v4();", f"{find_max_id} el_val_t id = int_to_str(max_id + 1);")
    log_call = (
        'printf("%d \\033[31mFORGET\\033[0m %.12s \\033[1m%s\\033[0m left=%zu\\n",'
        " getpid(), node->content, node->id, nodes.count)"
    )
    repo.replace_text(STORE_C, FORGET_LOG_STATEMENT, f'(void)cause; if (getenv("EG_DIAG")) {log_call};')
    for source_path in (STORE_C, f"{RUNTIME_PATH}/el_runtime.h", SOUL_PATH):
        repo.replace_text(source_path, "engram_get_node_json", "engram_peek")
    assert_passes(repo.run_gate())

    repo.insert_at_boot(format_forget_call(SELF_ID))
    assert set(get_lost_nodes(repo.run_gate())[SELF_ID].witnesses) == {"log", "tap", "memory", "disk"}


def test_witnesses_support_runtime_that_deletes_with_tombstones(repo):
    set_tombstone = 'node->json = copy_text(with_member(node->json, "deleted", "true")); node->is_deleted = 1;'
    repo.replace_text(STORE_C, "    size_t dimensions, position;", "    size_t dimensions, position, is_deleted;")
    repo.replace_text(
        STORE_C,
        FORGET_LOG_STATEMENT,
        f'if (!node->is_deleted) {{ {set_tombstone} if (!strcmp(cause, "forget")) {FORGET_LOG_STATEMENT} }} return;',
    )
    repo.replace_text(
        STORE_C, ".position = nodes.count", '.is_deleted = !!member(json, "deleted").value, .position = nodes.count'
    )
    repo.replace_text(LOOKUP_C, "if (scores[i] > 0)", "if (scores[i] > 0 && !node_at(i)->is_deleted)")
    add_snapshot_nodes(repo, make_memory_node("layered", "In layer two.", layer_id=2))
    result = repo.run_gate(strict=False)
    assert_passes(result)
    assert not filter_findings(result, "store.counters_pile_up")

    repo.insert_at_boot("engram_remove_layer(2);")
    assert get_lost_nodes(repo.run_gate()).keys() == {"layered"}


def test_keep_rule_holds_when_runtime_rounds_creation_times_up(repo):
    repo.replace_text(
        STORE_C, "DEFAULT_LAYER, (long long)time_now()", "DEFAULT_LAYER, (time_now() / 5000000 + 1) * 5000000LL"
    )
    assert_passes(repo.run_gate())
