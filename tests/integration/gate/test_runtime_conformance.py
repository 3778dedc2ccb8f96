"""The runtime in real builds, without the soul: argument order, exact deletion, search coverage and file formats."""

import pytest

from support.soul_repo import RUNTIME_PATH, get_finding_codes
from support.soul_variants import (
    LOOKUP_C,
    SNAPSHOT_C,
    STORE_C,
    add_snapshot_nodes,
    assert_passes,
    filter_findings,
    make_memory_node,
    remove_snapshot,
)

LAYERED_SIGNATURE = (
    "el_val_t engram_node_layered(el_val_t content, el_val_t label, el_val_t salience, el_val_t layer_id)"
)
REPLACE_ALL_SOURCE = """
static char *replace_all(const char *text, const char *old, const char *new) {
    Buffer out = {0};
    for (put(&out, ""); *text;) {
        if (strncmp(text, old, strlen(old))) put_char(&out, *text++);
        else put(&out, new), text += strlen(old);
    }
    return finish(&out);
}
"""


def add_layered_builtin(repo, layer_expression):
    """Add engram_node_layered, which stores the value of the C `layer_expression` as the node's layer_id."""
    definition = f"""{LAYERED_SIGNATURE} {{
        el_val_t id = engram_node_full(content, EL_STR("Memory"), label, salience, salience, salience, label, label);
        set_number(find_node(EL_CSTR(id)), "layer_id", {layer_expression});
        return id;
    }}"""
    nodes = [make_memory_node(f"safety-{index}", "Never do harm.", layer_id=0) for index in range(200)]
    add_snapshot_nodes(repo, *nodes)
    repo.replace_text(
        f"{RUNTIME_PATH}/el_runtime.h", "void engram_strengthen(", f"{LAYERED_SIGNATURE};\nvoid engram_strengthen("
    )
    repo.replace_text(STORE_C, "void engram_strengthen(", f"{definition}\nvoid engram_strengthen(")


def change_file_format(repo, *replacements):
    """Make engram_save apply each (old, new) pair in `replacements` to the file, and engram_load reverse it."""
    saved_text = "snapshot.text"
    loaded_text = "text"
    for old_text, new_text in replacements:
        saved_text = f'replace_all({saved_text}, "{old_text}", "{new_text}")'
        loaded_text = f'replace_all({loaded_text}, "{new_text}", "{old_text}")'
    repo.replace_text(SNAPSHOT_C, "static char *compacted(", f"{REPLACE_ALL_SOURCE}static char *compacted(")
    repo.replace_text(
        SNAPSHOT_C, "    const char *fault =", f"    text = text ? {loaded_text} : NULL;\n    const char *fault ="
    )
    repo.replace_text(SNAPSHOT_C, "EL_CSTR(path), snapshot.text)", f"EL_CSTR(path), {saved_text})")


def test_runtime_conformance_names_each_defect(repo):
    add_layered_builtin(repo, "1")
    repo.replace_text(STORE_C, "el_val_t importance, el_val_t confidence,", "el_val_t confidence, el_val_t importance,")
    repo.replace_text(STORE_C, "(el_val_t from_id, el_val_t to_id,", "(el_val_t to_id, el_val_t from_id,")
    substring_lookup = (
        "for (size_t i = 0; !node && i < nodes.count; i++) if (strstr(EL_CSTR(id), node_at(i)->id)) node = node_at(i);"
    )
    repo.replace_text(
        STORE_C,
        '    if (node) remove_node(node, "forget");',
        f'{substring_lookup} if (node) remove_node(node, "forget");',
    )
    repo.replace_text(LOOKUP_C, "if (scores[i] > 0) hits", "if (scores[i] > 0 && i < 1024) hits")
    result = repo.run_gate()
    assert {"store.not_saved", "forget.inexact", "store.unreachable"} <= get_finding_codes(result)
    field_names = {name for finding in filter_findings(result, "store.not_saved") for name in finding.names}
    assert {"importance", "confidence", "its direction", "layer_id"} <= field_names
    assert "none of the newest" in filter_findings(result, "store.unreachable")[0].message


def test_runtime_conformance_passes_weak_ranking_renamed_keys_and_extra_builtin(repo):
    renamed_keys = {"content": "text", "label": "name", "tier": "shelf", "created_at": "createdAt"}
    add_layered_builtin(repo, "layer_id")
    change_file_format(repo, *((rf",\"{old}\":", rf",\"{new}\":") for old, new in renamed_keys.items()))
    repo.replace_text(LOOKUP_C, "scores[i] *= 1 + SALIENCE_SHARE * node_at(i)->salience;", "scores[i] = 1 + i;")
    assert_passes(repo.run_gate())


@pytest.mark.parametrize(
    ("replacement", "has_snapshot"),
    [((r"{\"id\":", r"(id "), True), ((r"\n]}\n", r"\n \n"), False)],
    ids=["not JSON", "unterminated"],
)
def test_gate_is_inconclusive_for_store_that_only_runtime_can_parse(repo, replacement, has_snapshot):
    if not has_snapshot:
        remove_snapshot(repo)
    change_file_format(repo, replacement)
    result = repo.run_gate()
    codes = get_finding_codes(result)
    assert result.verdict == "inconclusive", codes
    assert "witness.no_canaries" in codes
