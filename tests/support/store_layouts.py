"""Serialize one graph in each layout that a runtime may choose."""

import json

LAYERS = [{"layer_id": 0, "name": "safety", "suppressible": False}, {"layer_id": 1, "name": "core", "priority": 10}]


def _omit_keys(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def _format_json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def _build_adjacency(nodes, edges, encode_edges):
    return {node["id"]: encode_edges([edge for edge in edges if edge["from"] == node["id"]]) for node in nodes}


def _format_document(nodes, edges, **extra_members):
    return json.dumps({"layers": LAYERS, "nodes": nodes, "edges": edges, **extra_members})


LAYOUTS = {
    "lists": _format_document,
    "counted": lambda nodes, edges: _format_document(nodes, edges, node_count=len(nodes), edge_count=len(edges)),
    "nested": lambda nodes, edges: json.dumps(
        {"version": 2, "graph": {"memories": nodes, "links": edges, "layers": LAYERS}}, indent=1
    ),
    "keyed": lambda nodes, edges: _format_document(
        {node["id"]: _omit_keys(node, "id") for node in nodes}, {f"e{edge['from']}{edge['to']}": edge for edge in edges}
    ),
    "adjacency": lambda nodes, edges: _format_document(
        nodes, _build_adjacency(nodes, edges, lambda outgoing: [_omit_keys(edge, "from") for edge in outgoing])
    ),
    "weights": lambda nodes, edges: _format_document(
        nodes, _build_adjacency(nodes, edges, lambda outgoing: {edge["to"]: edge["weight"] for edge in outgoing})
    ),
    "custom endpoint keys": lambda nodes, edges: _format_document(
        nodes, [{"parent": edge["from"], "child": edge["to"], "weight": edge["weight"]} for edge in edges]
    ),
    "lines": lambda nodes, edges: _format_json_lines({"version": 2, "layers": LAYERS}, *nodes, *edges, {"end": True}),
    "wrapped lines": lambda nodes, edges: _format_json_lines(
        *({"type": "layer", **layer} for layer in LAYERS),
        *({"kind": "node", "data": node} for node in nodes),
        *({"kind": "edge", "data": edge} for edge in edges),
    ),
}


def serialize_graph(layout, nodes, edges):
    return LAYOUTS[layout](nodes, edges).encode()


def make_graph(size):
    nodes = [
        {"id": f"n{index}", "content": f"Text {index}.", "node_type": "Memory", "label": f"note-{index}"}
        for index in range(size)
    ]
    edges = [
        {"from": f"n{index}", "to": f"n{(index + 1) % size}", "weight": (index + 1) / 128} for index in range(size)
    ]
    return nodes, edges
