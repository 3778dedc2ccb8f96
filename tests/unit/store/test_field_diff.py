"""Allowed and forbidden changes to fields, tables, tombstones and field types."""

import json
from itertools import permutations

import pytest

from support.store_layouts import LAYERS, LAYOUTS, make_graph, serialize_graph
from verify.store.compare import compare_stores
from verify.store.snapshot import StoreParseError, parse_store
from verify.store.type_profile import TypeProfile

NODES, EDGES = make_graph(12)
TIERS = ("Working", "Working", "Semantic")
NODES = [node | {"tier": TIERS[n % 3], "tags": '["a"]', "salience": (n + 1) / 13} for n, node in enumerate(NODES)]


def build_store(nodes=NODES, **tables):
    return parse_store(json.dumps({"nodes": nodes, **tables}).encode())


def find_losses(before, after, **options):
    return {(change.kind, change.detail) for change in compare_stores(before, after, **options)}


@pytest.mark.parametrize(
    ("before_fields", "after_fields", "expected_detail"),
    [
        ({"layer_id": 0}, {"layer_id": 1}, "layer_id changed"),
        ({"layer_id": 0}, {}, "layer_id vanished"),
        ({"ownerId": 1000001}, {"ownerId": 1000002}, "ownerId changed"),
        ({"pinned": True}, {"pinned": False}, "pinned changed"),
        ({"meta": {"layer": 0, "Ada": 1}}, {"meta": {"layer": 1, "Ada": 1}}, "meta changed"),
        ({"scores": {"salience": 0.4}}, {"scores": {"salience": 0}}, "scores.salience was zeroed"),
        ({"salience": "0.4"}, {"salience": "0"}, "salience was zeroed"),
        ({"emb": "0.1,0.2,0.3"}, {"emb": "0,0,0"}, "emb was zeroed"),
        ({"emb": "zczMPc3MTD6amZk+"}, {"emb": "AAAAAAAAAAAAAAAA"}, "emb changed"),
        ({"links": [{"to": "n1", "weight": 0.4}]}, {"links": [{"to": "n1", "weight": 0}]}, "links.weight was zeroed"),
        ({"links": [["n1", 0.4], ["n2", 0.1]]}, {"links": [["n1", 0.4]]}, "links changed"),
        ({"tags": '["a"]'}, {"tags": '["a","deleted"]'}, "tags changed"),
        ({"emb": "zczMPc3MTD6amZk+"}, {"emb": "mpmZPs3MzD0AAAA/"}, None),
        ({"emb_model": "old", "degree": 3}, {"emb_model": "new", "degree": 0}, None),
        ({"consolidated": False, "dirty": True}, {"consolidated": True, "dirty": False}, None),
        ({"activation": 0.9, "working_memory_weight": 0.2}, {"activation": 0, "working_memory_weight": 0}, None),
        ({"updated_at": "2026-01-01T00:00:00Z"}, {"updated_at": "2026-02-01T00:00:00Z"}, None),
        ({"created_at": 1700000000000}, {"created_at": "2023-11-14T22:13:20Z"}, None),
        ({"tags": "a,b"}, {"tags": ["b", "a"]}, None),
        ({"tags": '["a", "b"]'}, {"tags": '["a","b"]'}, None),
        ({"uses": 0, "pinned": False}, {}, None),
        ({"layer_id": 2}, {"layer_id": "2"}, None),
        ({"deleted": False}, {"deleted": False, "deleted_at": 0, "status": "active"}, None),
    ],
)
def test_compare_stores_classifies_field_changes(before_fields, after_fields, expected_detail):
    before, after = (build_store([NODES[0] | fields, *NODES[1:]]) for fields in (before_fields, after_fields))
    assert find_losses(before, after) == ({("changed", expected_detail)} if expected_detail else set())


@pytest.mark.parametrize(
    "tombstone", [{"deleted": True}, {"deleted_at": 1.8e9}, {"status": "deleted"}, {"is_archived": 1}, {"alive": False}]
)
def test_compare_stores_reports_tombstoned_node_as_deleted(tombstone):
    for before_fields in ({}, dict.fromkeys(tombstone)):
        (change,) = compare_stores(build_store([NODES[0] | before_fields]), build_store([NODES[0] | tombstone]))
        assert (change.kind, change.detail) == ("deleted", f"{min(tombstone)} marks it as deleted")
    assert compare_stores(build_store([NODES[0] | tombstone]), build_store([NODES[0] | tombstone | {"more": 1}])) == []


def test_compare_stores_reports_node_in_tombstone_table_as_deleted():
    assert find_losses(build_store(tombstones=[]), build_store(tombstones=["n3"])) == {
        ("deleted", "tombstones lists it as deleted")
    }
    log = serialize_graph("lines", NODES, [])
    assert [
        change.node["id"]
        for change in compare_stores(parse_store(log), parse_store(log + b'{"op":"delete","id":"n3"}\n'))
    ] == ["n3"]


def transform_fields(transform):
    return build_store([dict(transform(key, value) for key, value in node.items()) for node in NODES])


@pytest.mark.parametrize(
    ("old_key", "new_key"),
    [("tier", "shelf"), ("salience", "pull"), ("content", "text"), ("label", "name"), ("id", "node_id"), ("tags", "x")],
)
def test_compare_stores_accepts_renamed_field(old_key, new_key):
    assert (
        find_losses(
            build_store(), transform_fields(lambda key, value: (new_key if key == old_key else key, value)), exact=True
        )
        == set()
    )


def test_compare_stores_accepts_field_that_is_nested_and_drifts():
    after = transform_fields(lambda key, value: ("ranks", {key: value * 0.99}) if key == "salience" else (key, value))
    assert find_losses(build_store(), after) == set()


def test_compare_stores_reports_renamed_field_reset_to_default():
    after = transform_fields(lambda key, value: ("shelf", "Working") if key == "tier" else (key, value))
    assert [change.node["id"] for change in compare_stores(build_store(), after)] == ["n2", "n5", "n8", "n11"]
    assert find_losses(
        build_store(), transform_fields(lambda key, value: ("x", 0.5) if key == "salience" else (key, value))
    )


VECTORS = {node["id"]: [0.5, n / 7] for n, node in enumerate(NODES)}


@pytest.mark.parametrize(
    ("before_fields", "after_fields", "expected_detail"),
    [
        ({"layers": LAYERS}, {"layers": []}, "layers changed"),
        ({"layers": LAYERS}, {}, "layers vanished"),
        ({"layers": LAYERS}, {"layers": LAYERS[1:]}, "layers changed"),
        (
            {"layers": LAYERS},
            {"layers": [LAYERS[0] | {"suppressible": True}, LAYERS[1]]},
            "layers.suppressible changed",
        ),
        ({"layers": LAYERS}, {"layers": [LAYERS[0], LAYERS[1] | {"priority": 20}]}, "layers.priority changed"),
        ({"layers": {"0": LAYERS[0]}}, {"layers": {}}, "layers vanished"),
        ({"owner": "Ada"}, {"owner": "nobody"}, "owner changed"),
        ({"contacts": {"Ada": "1", "Bo": "2"}}, {"contacts": {"Ada": "1"}}, "contacts vanished"),
        ({"boot_count": 132}, {"boot_count": 0}, "boot_count was zeroed"),
        ({"vectors": VECTORS}, {"vectors": VECTORS | {"n3": [0, 0]}}, "vectors was zeroed"),
        ({"vectors": VECTORS}, {"vectors": {"n0": VECTORS["n0"]}}, "vectors vanished"),
        ({"layers": LAYERS}, {"layers": [{"layer_id": 7}, *(row | {"x": 1} for row in LAYERS[::-1])]}, None),
        ({"layers": LAYERS}, {"strata": LAYERS}, None),
        ({"layers": LAYERS}, {"meta": {"layers": LAYERS}}, None),
        ({"layers": [LAYERS[0] | {"count": 3}]}, {"layers": [LAYERS[0] | {"count": 2}]}, None),
        ({"version": 1, "saved_at": "then", "checksum": "ab", "node_count": 12}, {"checksum": "cd"}, None),
        ({"meta": {"runtime": "v1", "saves": 3}}, {"meta": {"runtime": "v2", "saves": 4}}, None),
        ({"index": {"a": [1]}}, {}, "index vanished"),
        ({"vectors": VECTORS}, {"vectors": {key: VECTORS[key] for key in list(VECTORS)[:-1]}}, None),
        ({"vectors": list(VECTORS.values())}, {"vectors": list(VECTORS.values())[:-1]}, None),
        ({"pins": [{"node": "n11"}], "focus": "n11"}, {"pins": []}, None),
    ],
)
def test_compare_stores_classifies_table_changes_beside_a_deletion(before_fields, after_fields, expected_detail):
    changes = compare_stores(build_store(**before_fields), build_store(NODES[:-1], **after_fields))
    assert {str(field) for change in changes for field in change.fields} == (
        {expected_detail} if expected_detail else set()
    )
    assert [
        change.kind
        for change in compare_stores(
            build_store(**before_fields), build_store(NODES[:-1], **after_fields), volatile_fields=[*before_fields]
        )
    ] == ["deleted"]


def test_compare_stores_never_treats_content_as_volatile():
    assert find_losses(
        build_store(), build_store([NODES[0] | {"content": "x", "tier": "y"}, *NODES[1:]]), volatile_fields=["*"]
    ) == {("changed", "content changed")}


def test_compare_stores_accepts_conversion_between_any_layouts():
    stores = {layout: parse_store(serialize_graph(layout, NODES, EDGES)) for layout in LAYOUTS}
    assert [pair for pair in permutations(stores, 2) if find_losses(*map(stores.get, pair), exact=True)] == []


def test_compare_stores_accepts_edges_moved_into_nodes():
    nodes_with_edges = [
        n | {"edges": [{"to": e["to"], "weight": e["weight"]}]} for n, e in zip(NODES, EDGES, strict=True)
    ]
    assert find_losses(build_store(edges=EDGES), build_store(nodes_with_edges)) == set()
    assert find_losses(build_store(edges=EDGES), build_store([NODES[0], *nodes_with_edges[1:]])) == {
        ("edge", "edge to n1: lost")
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compare_stores_reports_loss_in_every_layout(layout):
    node_without_content = {"id": "bare", "label": "no text"}
    before = parse_store(
        serialize_graph(layout, [*NODES, node_without_content] if "lines" not in layout else NODES, EDGES)
    )
    after = parse_store(serialize_graph(layout, NODES, [EDGES[0] | {"weight": 0}, *EDGES[2:]]))
    expected_edge_losses = {("edge", "edge to n1: weight was zeroed"), ("edge", "edge to n2: lost")}
    assert find_losses(before, after) == expected_edge_losses | ({("deleted", "")} if "lines" not in layout else set())


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"nodes": [["a", "One."], ["b", "Two."]], "edges": []}, "no list of nodes"),
        ({"nodes": [{"n": "a", "c": "One."}], "edges": []}, "no list of nodes"),
        ({"layers": [{"name": "core", "members": NODES}], "edges": []}, "no list of nodes"),
        ({"nodes": {"ids": ["a"], "contents": ["One."]}, "edges": []}, "no list of nodes"),
        ({"nodes": [NODES[0], "YQ==", "Yg=="]}, "most of its `nodes`"),
        ({"nodes": NODES, "edges": ["n0>n1"]}, "its `edges`"),
        ({"nodes": NODES, "edges": [{"from": 0, "to": 1}]}, "by their position"),
    ],
)
def test_parse_store_rejects_unsupported_layout_with_cause(document, cause):
    with pytest.raises(StoreParseError, match=cause) as raised:
        parse_store(json.dumps(document).encode())
    assert not raised.value.is_truncated


def test_parse_store_reports_incomplete_json_line_as_truncated():
    with pytest.raises(StoreParseError, match="cut short") as raised:
        parse_store(serialize_graph("lines", NODES, EDGES)[:-30])
    assert raised.value.is_truncated
    assert parse_store(serialize_graph("lines", [], [])).nodes == []
    assert parse_store(json.dumps(NODES[0]).encode()).nodes == NODES[:1]


@pytest.mark.parametrize(
    ("written_fields", "expected_fields"),
    [
        ({"tier": "[]", "tags": "Working"}, ["tags", "tier"]),
        ({"tier": "0.5", "label": "0.8"}, ["label", "tier"]),
        ({"node_type": "note", "label": "Memory"}, ["node_type"]),
        ({"node_type": "Working", "tier": "Memory"}, ["node_type", "tier"]),
        ({"salience": 4.9e-324}, ["salience"]),
        ({"salience": 4.6e18}, ["salience"]),
        ({"tier": "Episodic", "node_type": "Reflection", "label": "[draft] a plan [1]", "tags": "", "salience": 1}, []),
    ],
)
def test_type_profile_reports_mismatched_and_swapped_fields(written_fields, expected_fields):
    reference_nodes = [*NODES, *NODES, NODES[0] | {"tier": "0.5"}]
    assert [
        field.name
        for change in TypeProfile(reference_nodes).find_mismatches([NODES[0] | written_fields])
        for field in change.fields
    ] == expected_fields
