import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.history_builder import make_contract
from support.paths import REPOSITORY_ROOT
from support.soul_repo import CLI_PATH, RUNTIME_PATH, SoulRepo
from support.store_layouts import LAYERS, LAYOUTS, make_graph, serialize_graph
from verify.base.errors import InputError
from verify.recovery.difference import compare_snapshot_files
from verify.recovery.restore import restore_from_backup
from verify.store.compare import compare_stores
from verify.store.snapshot import parse_store

NODES, EDGES = make_graph(6)
NODES = [node | {"salience": (n + 1) / 10, "layer_id": n % 3, "tags": ["old"]} for n, node in enumerate(NODES)]
NEW_NODE = {"id": "new", "content": "Written since.", "node_type": "Memory", "label": "note"}
NEW_EDGE = {"from": "n5", "to": "new", "weight": 0.25}


@pytest.fixture
def run_restore(tmp_path):
    def restore_store(backup, store, **options):
        for name, data in (("backup", backup), ("store", store)):
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        restore_store.result = restore_from_backup(tmp_path / "backup", tmp_path / "store", tmp_path / "out", **options)
        return (tmp_path / "out").read_bytes()

    return restore_store


def build_subgraph(nodes, edges):
    ids = {node["id"] for node in nodes}
    return nodes, [edge for edge in edges if {edge["from"], edge["to"]} <= ids]


def sort_edges(edges):
    return sorted(map(repr, edges))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_restore_recovers_nodes_fields_and_edges_and_keeps_new_ones(run_restore, layout):
    damaged = [NODES[1] | {"salience": 0, "layer_id": 9}, NODES[2] | {"content": "Te"}, NODES[3], NODES[5], NEW_NODE]
    current = build_subgraph(damaged, [EDGES[1] | {"weight": 0}, NEW_EDGE])
    output = parse_store(run_restore(serialize_graph(layout, NODES, EDGES), serialize_graph(layout, *current)))
    intact = parse_store(serialize_graph(layout, [*NODES, NEW_NODE], [*EDGES, NEW_EDGE]))
    assert (output.nodes, sort_edges(output.edges), output.tables) == (
        intact.nodes,
        sort_edges(intact.edges),
        intact.tables,
    )


@pytest.mark.parametrize(("old", "new"), [("nested", "lines"), ("lines", "lists"), ("lists", "lists")])
def test_restore_writes_layout_of_current_store(run_restore, old, new):
    output = run_restore(serialize_graph(old, NODES, EDGES), serialize_graph(new, *build_subgraph(NODES[:4], EDGES)))
    assert re.sub(rb"[ ]", b"", output) == re.sub(rb"[ ]", b"", serialize_graph(new, NODES, EDGES))


@pytest.mark.parametrize(("old", "new"), [("keyed", "lists"), ("lists", "keyed"), ("lists", "wrapped lines")])
def test_restore_converts_nodes_between_layouts(run_restore, old, new):
    assert parse_store(run_restore(serialize_graph(old, NODES, []), serialize_graph(new, NODES[1:], []))).nodes == NODES


def test_restore_rejects_incompatible_edge_format(run_restore, tmp_path):
    with pytest.raises(InputError, match="use different formats for their edges"):
        run_restore(serialize_graph("custom endpoint keys", NODES, EDGES), serialize_graph("lists", NODES, EDGES[1:]))
    assert not (tmp_path / "out").exists()


def test_restore_keeps_bytes_of_record(run_restore):
    lost = b'{"id":"b", "content":"\xff \\ud83c \\u00e9","s":-nan,"w":0.50}'
    intact = b'{"nodes":[\n{"id":"a","content":"x"},\n%b,\n{"id":"c","content":"y"}\n]}\n' % lost
    assert run_restore(intact, intact.replace(lost + b",\n", b"")) == intact


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"content": "Corrected."}, {"content": "Corrected."}),
        ({"content": "Text", "updated_at": 1.8e9}, {"content": "Text", "updated_at": 1.8e9}),
        ({"content": ""}, {}),
        ({"salience": 0.11, "tags": ["new"]}, {"salience": 0.11, "tags": ["new", "old"]}),
        ({"deleted": True, "content": "[gone]"}, {}),
    ],
)
def test_restore_keeps_edits_and_repairs_damage(run_restore, current, expected):
    assert json.loads(run_restore(NODES, [NODES[0] | current, *NODES[1:]])) == [NODES[0] | expected, *NODES[1:]]


def test_restore_reports_edited_text_and_reverts_it_on_request(run_restore, tmp_path):
    current = [NODES[0] | {"content": "Mangled"}, *NODES[1:]]
    run_restore(NODES, current)
    assert [change.detail for change in run_restore.result.retained_edits] == ["content changed"]
    (tmp_path / "out").unlink()
    assert json.loads(run_restore(NODES, current, revert=["content"])) == NODES


def test_restore_keeps_both_nodes_of_reused_id(run_restore):
    old = NEW_NODE | {"content": "First.", "created_at": 1.7e9}
    new = NEW_NODE | {"created_at": 1.75e9}
    assert json.loads(run_restore([old], [new])) == [old | {"id": "new-restored"}, new]


def test_restore_writes_renamed_field_under_current_key(run_restore):
    current = [{key.replace("layer_id", "layer"): value for key, value in node.items()} for node in NODES]
    assert json.loads(run_restore(NODES, [current[0] | {"layer": 7}, *current[1:5]])) == current


def test_restore_recovers_table_rows_and_keeps_new_ones(run_restore):
    vectors = {node["id"]: [0.5, n / 7] for n, node in enumerate(NODES)}
    added = {"layer_id": 5, "name": "custom"}
    backup = {"nodes": NODES, "layers": LAYERS, "vectors": vectors, "owner": "Ada", "edges": EDGES[1:2]}
    current = {"nodes": NODES[1:], "layers": [LAYERS[1] | {"priority": 0}, added], "deleted": ["n0", "x"]}
    current["vectors"] = {name: vector for name, vector in vectors.items() if name != "n0"}
    output = json.loads(run_restore(backup, current))
    assert output == backup | {"layers": [LAYERS[1], added, LAYERS[0]], "deleted": ["x"]}


@pytest.mark.parametrize("layout", ["lines", "wrapped lines"])
def test_restore_recovers_table_in_json_lines(run_restore, layout):
    backup = serialize_graph(layout, NODES, EDGES)
    current = re.sub(rb'\{"type": "layer".*\n', b"", backup).replace(json.dumps(LAYERS).encode(), b"[]")
    assert compare_stores(parse_store(backup), parse_store(current))
    assert parse_store(run_restore(backup, current)) == parse_store(backup)


def test_restore_omits_nodes_allowed_by_rule_or_skipped(run_restore):
    def make_numbered_node(label, n):
        return {"id": f"{label}-{n}", "content": f"{label}:{n}", "label": label, "created_at": 1.7e9 + n}

    backup = {
        "nodes": [
            *NODES,
            make_numbered_node("soul:boot_count", 1),
            make_numbered_node("event", 1),
            make_numbered_node("event", 2),
        ],
        "edges": EDGES,
    }
    current = {"nodes": [make_numbered_node("soul:boot_count", 2), make_numbered_node("event", 3)], "edges": []}
    contract = make_contract('[[forget]]\nlabel = "event"\nkeep = 2')
    output = json.loads(run_restore(backup, current, contract=contract, skip=["n0", "note-[12]"]))
    assert [node["id"] for node in output["nodes"]] == ["n3", "n4", "n5", "event-2", "soul:boot_count-2", "event-3"]
    assert output["edges"] == EDGES[3:5]
    with pytest.raises(InputError, match="no node has an id or a label like n77"):
        run_restore(backup, current, skip=["n77"])


def test_restore_leaves_inputs_unchanged_and_writes_private_file(tmp_path):
    files = {
        tmp_path / "backup": json.dumps(NODES),
        tmp_path / "store": json.dumps(NODES[2:]),
        tmp_path / "skip-list": "n0",
    }
    for file, text in files.items():
        file.write_text(text)

    def run_command(output):
        command = [CLI_PATH, "restore", "backup", "store", "--skip-from", "skip-list", "--out", output]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert [run_command(name).returncode for name in ("backup", "store", "skip-list", ".")] == [2] * 4
    process = run_command("out")
    assert process.stdout.splitlines()[-1] == "Wrote out, with these restored: 1 node, 0 repaired, 0 edges"
    assert "Text" not in process.stdout
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
    assert {file: file.read_text() for file in files} == files


def test_recovery_manual_leads_from_incident_to_pass(tmp_path):
    """Run the manual's commands on the store that a real boot of the faulty build saved."""
    repo = SoulRepo(tmp_path / "soul")
    manual = (REPOSITORY_ROOT / "docs/recovery.md").read_text()
    identity = {
        f"GIT_{role}_{attribute}": "dev@example.com"
        for role in ("AUTHOR", "COMMITTER")
        for attribute in ("NAME", "EMAIL")
    }
    environment = os.environ | identity | {"HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
    environment |= {"PATH": f"{Path(CLI_PATH).parent}:{os.environ['PATH']}", "BACKUP": str(tmp_path / "backup.json")}
    environment |= {"STORE": str(tmp_path / "live.json")}

    def run_shell(script):
        process = subprocess.run(
            ["bash", "-ec", script], cwd=repo.root, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    run_shell('cp snapshot.json "$BACKUP"; git init -q; git add .; git commit -qm soul; git tag v1.0.0')
    repo.replace_text(
        f"{RUNTIME_PATH}/engram_lookup.c", "with_neighbours = matching == BY_TERMS", "with_neighbours = true"
    )
    run_shell("git commit -qam 'Widen every lookup'; git commit -q --allow-empty -m 'Something else'")
    assert repo.run_gate(keep=tmp_path / "kept").verdict == "block"
    (saved,) = tmp_path.glob("kept/*/*-snapshot-production/**/engram/snapshot.json")
    current = json.loads(saved.read_bytes())
    intentionally_deleted = next(node for node in current["nodes"] if node["id"] == "private-diary")
    current["nodes"] = [*(node for node in current["nodes"] if node is not intentionally_deleted), NEW_NODE]
    (tmp_path / "live.json").write_text(json.dumps(current))

    log = run_shell("".join(re.findall(r"(?s)```sh\n(.*?)```", manual)))
    assert re.search(r"(?s)LOST: .*is the first bad commit.*Widen every lookup.*Wrote .*PASS", log)
    difference = compare_snapshot_files(
        tmp_path / "backup.json", tmp_path / "live.json", repo.contract, False
    ).difference
    assert [loss.id for loss in difference.losses] == ["private-diary"]
    assert NEW_NODE in json.loads((tmp_path / "live.json").read_bytes())["nodes"]
