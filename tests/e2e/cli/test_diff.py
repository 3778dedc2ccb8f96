import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import verify
from support.history_builder import make_contract
from support.soul_repo import CLI_PATH
from verify.base.errors import InputError
from verify.recovery.difference import compare_snapshot_files, export_lost_nodes
from verify.store.editing import extract_subset
from verify.store.snapshot import parse_store

LOST_NODE = (
    rb'{"id":"b","label":"x\u001b[2J","type":"Value", "content":"secret %b \ud83c \udcff ],}\"","s":-nan,"w":1e-05}'
)
LOST_NODE %= b"\xff\xfe"
NODE_A = b'{"id":"a","content":"one","tier":"x"}'
NODE_C = b'{"id":"c","content":"three","v":[0.5,true]}'
EDGE_AB = b'{"from_id":"a","to_id":"b","weight":0.50}'
EDGE_AC = b'{"from_id":"a","to_id":"c"}'


def serialize_store(nodes, edges):
    return b'{"nodes":[%b],\n"edges":[%b],"layers":[{"id":1}],"version":2}' % (b",\n".join(nodes), b", ".join(edges))


BEFORE = serialize_store([NODE_A, LOST_NODE, NODE_C], [EDGE_AB, EDGE_AC])


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "before é.json").write_bytes(BEFORE)
    (tmp_path / "after").write_bytes(serialize_store([NODE_A, NODE_C], [EDGE_AC]))
    return tmp_path


def run_diff(directory, *arguments):
    command = [CLI_PATH, "diff", "before é.json", "after", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


def test_diff_reports_loss_without_content_and_exports_original_bytes(directory):
    process = run_diff(directory, "--export", "lost.json", "--report", "json=r.json")
    assert process.returncode == 1
    assert "deleted  b  Value  x\\x1b[2J" in process.stdout
    report = (directory / "r.json").read_text()
    assert "secret" not in process.stdout + report
    assert (json.loads(report)["format"], [loss["id"] for loss in json.loads(report)["losses"]]) == (1, ["b"])
    assert (directory / "lost.json").read_bytes().replace(b"\n", b"") == serialize_store(
        [LOST_NODE], [EDGE_AB]
    ).replace(b"\n", b"")
    assert (directory / "lost.json").stat().st_mode & 0o777 == 0o600
    assert "secret \\xff\\xfe" in run_diff(directory, "--show-content").stdout


def test_diff_applies_volatile_fields_and_rules_of_contract(directory):
    (directory / "after").write_bytes(BEFORE.replace(b'"tier":"x"', b'"tier":"y"'))
    assert "tier changed" in run_diff(directory).stdout
    contract_lines = 'runtime = {path = "r", version = "1"}\nstore.volatile = ["tier"]\nforget = [{ids = ["b"]}]'
    (directory / "soul-contract.toml").write_text(contract_lines)
    process = run_diff(directory)
    assert (process.returncode, process.stdout.splitlines()[-1]) == (
        0,
        "Nothing lost of 3 nodes in these files; 0 added",
    )
    (directory / "after").write_bytes(serialize_store([NODE_A, NODE_C], [EDGE_AC]))
    process = run_diff(directory)
    assert process.returncode == 0
    assert 'Allowed: 1 node (rule: ids = ["b"])' in process.stdout


def make_node(node_id, content="kept"):
    return {"id": node_id, "content": content}


def compare_documents(tmp_path, contract_lines, before, after, show_content=False):
    for name, document in (("before", before), ("after", after)):
        (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
    return compare_snapshot_files(
        tmp_path / "before", tmp_path / "after", make_contract(contract_lines), show_content
    ).difference


def make_numbered_node(label, number, hours=0):
    created_at = 1.7e9 + 3600 * hours + number
    return {"id": f"{label[-5:]}{number}", "content": f"{label}:{number}", "label": label, "created_at": created_at}


@pytest.mark.parametrize(
    ("bound", "boot_count", "remaining_events", "expected_ids"),
    [
        ("keep = 3", 2, [3, 4, 5], []),
        ("keep = 3", 2, [2, 4, 5], ["event3"]),
        ("max = 1", 2, [3], []),
        ("max = 1", 1, [3], ["event1", "event2"]),
        ('older_than = "20h"', 1, [], []),
        ('older_than = "48h"', 1, [2, 3], ["event1"]),
    ],
)
def test_diff_allows_deletions_only_within_rule_bounds(tmp_path, bound, boot_count, remaining_events, expected_ids):
    before = [make_numbered_node("soul:boot_count", 7), *(make_numbered_node("event", number) for number in (1, 2, 3))]
    after = [
        make_numbered_node("soul:boot_count", 7 + boot_count, hours=24),
        *(make_numbered_node("event", number) for number in remaining_events),
    ]
    difference = compare_documents(tmp_path, f'[[forget]]\nlabel = "event"\n{bound}', before, after)
    assert ([loss.id for loss in difference.losses], difference.lost) == (expected_ids, bool(expected_ids))
    assert "count7" in [loss.id for loss in difference.covered]


def test_diff_reports_boot_counter_deleted_without_replacement(tmp_path):
    assert compare_documents(
        tmp_path,
        "",
        [make_numbered_node("soul:boot_count", 7), make_numbered_node("note", 1)],
        [make_numbered_node("note", 1)],
    ).lost


@pytest.mark.parametrize("label", ["Margaret", "Margaret is ill", "margaret is i…", "is ill again"])
def test_diff_redacts_label_derived_from_content(tmp_path, label):
    before = [{"id": "a", "label": label, "content": "Margaret is ill again."}]
    assert compare_documents(tmp_path, "", before, []).losses[0].label == "[withheld]"
    assert compare_documents(tmp_path, "", before, [], show_content=True).losses[0].label == label


@pytest.mark.parametrize(
    ("before", "after", "detail"),
    [
        ([make_node("a") | {"deleted": False}], [make_node("a") | {"deleted": True}], "deleted marks it as deleted"),
        ({"memories": {"a": {"label": "x"}, "b": {"content": "y"}}}, {"memories": {"b": {"content": "y"}}}, ""),
        (
            {"nodes": [make_node("a"), make_node("b")], "adjacency": {"a": ["b"], "b": ["a"]}},
            {"nodes": [make_node("a"), make_node("b")], "adjacency": {"b": ["a"]}},
            "edge to b: lost",
        ),
    ],
)
def test_diff_reports_loss_in_any_representation(tmp_path, before, after, detail):
    assert [(loss.id, loss.detail) for loss in compare_documents(tmp_path, "", before, after).losses] == [("a", detail)]


def test_diff_allows_purge_of_tombstoned_but_not_archived_node(tmp_path):
    marked = [make_node("a") | {"deleted": True}, make_node("b") | {"archived": True}]
    assert [loss.id for loss in compare_documents(tmp_path, "", marked, []).losses] == ["b"]


def test_diff_never_overwrites_input_or_earlier_export(directory):
    (directory / "link").symlink_to("after")
    (directory / "hard").hardlink_to(directory / "after")
    (directory / "earlier").write_text("{}")
    files = {file: file.read_bytes() for file in directory.iterdir()}
    comparison = compare_snapshot_files(directory / "before é.json", directory / "after", None, False)
    for name in ("after", "link", "hard", "earlier"):
        with pytest.raises(InputError, match=name):
            export_lost_nodes(comparison, directory / name, [directory / "after"])
    assert run_diff(directory, "--report=json=after").returncode == 2
    assert run_diff(directory, "--report=json=x", "--export=x").returncode == 2
    assert {file: file.read_bytes() for file in directory.iterdir()} == files


def test_diff_reports_exactly_the_incomplete_nodes_of_truncated_file(directory):
    for size in range(len(BEFORE)):
        (directory / "after").write_bytes(BEFORE[:size] + bytes(size % 2))
        difference = verify.diff(directory / "before é.json", directory / "after")
        expected = [
            name for name, record in zip("abc", (NODE_A, LOST_NODE, NODE_C), strict=True) if record not in BEFORE[:size]
        ]
        assert [loss.id for loss in difference.losses if loss.kind == "deleted"] == expected, size
        assert difference.lost and difference.after.damage
    assert "AFTER cannot be loaded: it is cut short" in run_diff(directory).stdout


@pytest.mark.parametrize("data", [b"hello", b'{"nodes":[{"id":"a"]}', b'{"nodes":[{"id" "a"},{"id'])
def test_diff_rejects_file_that_is_not_a_snapshot(directory, data):
    (directory / "after").write_bytes(data)
    with pytest.raises(InputError, match="after: not a snapshot"):
        verify.diff(directory / "before é.json", directory / "after")


@pytest.mark.parametrize(
    ("before", "after", "exported"),
    [
        ([make_node("a"), make_node("b", "x")], [make_node("a")], [make_node("b", "x")]),
        ([make_node("a"), make_node("a", "duplicate")], [make_node("a")], [make_node("a", "duplicate")]),
        ([make_node("a", "was")], [make_node("a", "is")], [make_node("a", "was")]),
        (
            {"memories": {"a": {"content": "kept"}, "b": {"content": "x"}}, "vectors": {"a": [1], "b": [2]}},
            [make_node("a")],
            {"memories": {"b": {"content": "x"}}, "vectors": {"b": [2]}},
        ),
        (
            {"graph": {"nodes": [make_node("a"), make_node("b"), make_node("c")], "links": [["a", "b"], ["a", "c"]]}},
            {"graph": {"nodes": [make_node("a"), make_node("c")], "links": [["a", "c"]]}},
            {"graph": {"nodes": [make_node("b")], "links": [["a", "b"]]}},
        ),
        (
            {
                "nodes": [make_node(1), make_node(2), make_node(3)],
                "edges": [{"src": 1, "dst": 2}, {"src": 1, "dst": 3}],
            },
            {"nodes": [make_node(1), make_node(3)], "edges": [{"src": 1, "dst": 3}]},
            {"nodes": [make_node(2)], "edges": [{"src": 1, "dst": 2}]},
        ),
        (
            {"nodes": [make_node("a"), make_node("b")], "edges": [{"from": "a", "to": "b"}]},
            {"nodes": [make_node("a"), make_node("b")]},
            {"nodes": [], "edges": [{"from": "a", "to": "b"}]},
        ),
    ],
)
def test_export_lost_nodes_keeps_snapshot_layout(tmp_path, before, after, exported):
    for name, document in (("before", before), ("after", after)):
        (tmp_path / name).write_text(json.dumps(document, indent=1))
    export_lost_nodes(
        compare_snapshot_files(tmp_path / "before", tmp_path / "after", None, False), tmp_path / "lost", []
    )
    assert json.loads((tmp_path / "lost").read_text()) == exported


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.text('"\\[]{},: é', max_size=6), max_size=5), st.sampled_from([None, 1]))
def test_extract_subset_splits_records_with_json_punctuation_in_content(texts, indent):
    nodes = [make_node(str(number), text) for number, text in enumerate(texts)]
    data = json.dumps({"nodes": nodes}, indent=indent, ensure_ascii=False).encode()
    assert parse_store(extract_subset(data, ["0", "2", "4"])).nodes == nodes[::2]
