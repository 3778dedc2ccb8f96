"""Compare the values that the gate passed to the runtime's builtins with what the runtime saved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from verify.datamodel.runtime_conformance import SeedResult
from verify.runtime.nodes import ADJACENCY_KEYS, Node
from verify.store.compare import Change, FieldChange
from verify.store.records import UnclassifiedRecord
from verify.store.snapshot import Edge, Store, iter_adjacency_edges
from verify.store.tolerances import is_close_number

_REQUIRED_FIELDS = ("content", "node_type", "label", "tags")  # a runtime need not store a number or a tier


def find_misstored_values(seed_result: SeedResult, saved_store: Store) -> list[Change]:
    seeded_nodes = {node["id"]: node for node in seed_result.nodes}
    saved_nodes = {node["id"]: node for node in saved_store.nodes if node["id"] in seeded_nodes}
    changes = []
    for node in seed_result.nodes:
        if node["id"] not in saved_nodes:
            changes.append(Change("deleted", node))
        elif fields := _find_misstored_fields(node, saved_nodes[node["id"]]):
            changes.append(Change("changed", node, fields))
    saved_edges = _index_edges(saved_store, saved_nodes, seeded_nodes)
    return changes + list(_find_misstored_edges(seed_result, saved_edges, saved_nodes))


def _index_edges(
    saved_store: Store, saved_nodes: Mapping[str, Node], seeded_nodes: dict[str, Node]
) -> dict[tuple[str, str], Edge]:
    """Return the saved edges that start at a seeded node, also those stored inside it, by their ends."""
    edges = list(saved_store.edges)
    for node in saved_nodes.values():
        for key in node.keys() & ADJACENCY_KEYS:
            edges += iter_adjacency_edges(UnclassifiedRecord(node["id"], node[key]), seeded_nodes)
    return {(edge.source, edge.target): edge for edge in edges if edge.source in seeded_nodes}


def _find_misstored_edges(
    seed_result: SeedResult, saved_edges: Mapping[tuple[str, str], Edge], saved_nodes: Mapping[str, Node]
) -> Iterator[Change]:
    seeded_nodes = {node["id"]: node for node in seed_result.nodes}
    are_all_reversed = all((edge.source, edge.target) not in saved_edges for edge in seed_result.edges)
    for edge in seed_result.edges:
        source_node = seeded_nodes[edge.source]
        saved_edge = saved_edges.get((edge.source, edge.target)) or saved_edges.get((edge.target, edge.source))
        if saved_edge is None:
            # The source node may refer to its target in a form that the gate does not parse.
            if edge.target not in repr(saved_nodes.get(edge.source)):
                yield Change("edge", source_node, edge=edge)
        elif are_all_reversed:
            yield Change("edge", source_node, (FieldChange("its direction", "was reversed"),), edge)
        elif fields := _find_misstored_fields(edge.fields, saved_edge.fields):
            yield Change("edge", source_node, fields, edge)


def _find_misstored_fields(arguments: Node, saved: Node) -> tuple[FieldChange, ...]:
    names = [name for name in arguments if _is_misstored(name, arguments, saved)]
    return tuple(FieldChange(name, "changed", arguments[name], saved.get(name)) for name in names)


def _is_misstored(name: str, arguments: Node, saved: Node) -> bool:
    """An argument may be saved under any key. But if a key has the argument's name, it must hold that argument."""
    argument = arguments[name]
    saved_value = saved.get(name)
    if saved_value == argument or _represents_value(saved_value, argument):
        return False
    other_arguments = [value for key, value in arguments.items() if key != name]
    if saved_value is not None and any(_represents_value(saved_value, other) for other in other_arguments):
        return True
    if _has_same_scalar_type(saved_value, argument):
        return True
    return name in _REQUIRED_FIELDS and not any(_represents_value(value, argument) for value in saved.values())


def _has_same_scalar_type(saved_value: object, argument: object) -> bool:
    return not isinstance(saved_value, dict | list | None) and isinstance(saved_value, str) == isinstance(argument, str)


def _represents_value(saved_value: Any, argument: Any) -> bool:
    if not isinstance(argument, str):
        with suppress(TypeError, ValueError):
            return is_close_number(argument, float(saved_value))
        return False
    if argument.startswith('["'):  # tags, which may be saved as a list or as text
        return argument.strip('["]') in str(saved_value)
    if not isinstance(saved_value, str):
        return False
    return saved_value == argument or (argument.isalpha() and saved_value.lower() == argument.lower())
