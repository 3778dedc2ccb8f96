import pytest

from support.store_layouts import LAYOUTS, make_graph, serialize_graph
from verify.store.compare import compare_stores
from verify.store.editing import extract_subset, pad_store
from verify.store.snapshot import Edge, parse_store

NODES, EDGES = make_graph(5)
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS)


@parametrize_layouts
def test_parse_store_reads_same_graph_from_every_layout(layout):
    store = parse_store(serialize_graph(layout, NODES, EDGES))
    assert store.nodes == NODES
    assert store.edges == [Edge(edge["from"], edge["to"], {"weight": edge["weight"]}) for edge in EDGES]


@parametrize_layouts
def test_extract_subset_matches_serialized_subgraph(layout):
    assert extract_subset(serialize_graph(layout, NODES, EDGES), ["n0", "n1", "n2"]) == serialize_graph(
        layout, NODES[:3], EDGES[:2]
    )


@parametrize_layouts
def test_pad_store_keeps_existing_nodes_and_adds_unique_ones(layout):
    counter = {"id": "grown-7", "content": "soul:boot_count:3", "node_type": "Memory", "label": "soul:boot_count"}
    data = serialize_graph(
        layout, [counter, *(node | {"vector": [0.5] * 64, "slug": node["content"]} for node in NODES)], EDGES
    )
    store = parse_store(pad_store(data, 100))
    assert [len({node[key] for node in store.nodes}) for key in ("id", "content", "label")] == [100] * 3
    assert not any("vector" in node or "slug" in node for node in store.nodes[6:])
    assert compare_stores(parse_store(data), store) == []
    assert store.tables.get("node_count", 100) == 100
    assert pad_store(data, 6) == data


@parametrize_layouts
def test_parse_store_shares_unchanged_records_with_reference_store(layout):
    nodes, edges = make_graph(200)
    first = parse_store(serialize_graph(layout, nodes, edges))
    later = parse_store(serialize_graph(layout, [*nodes[:50], nodes[50] | {"label": "x"}, *nodes[51:]], edges), first)
    assert [before["id"] for before, after in zip(first.nodes, later.nodes, strict=True) if before is not after] == [
        "n50"
    ]
    assert later.nodes[50]["content"] is first.nodes[50]["content"]
