"""Load and derive the states that trials start from."""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from verify.base.files import expand_file_paths
from verify.base.spill import spill_if_large
from verify.contract.model import Contract
from verify.datamodel.history import Boot
from verify.datamodel.trial import InitialState
from verify.runtime.nodes import Node, get_field_text, get_node_type
from verify.store.editing import extract_subset
from verify.store.snapshot import Store, parse_store, read_snapshot

# A miniature has this many nodes for each of the most common values of each attribute. Short nodes are preferred.
_NODES_PER_VALUE = 2
_MAX_VALUE_COUNT = 32
_MAX_SHORT_CONTENT_LENGTH = 2000
_LITERAL_LABEL = "literal label"  # the attribute whose values are all kept, since the soul may search for any


class TrialStates(Struct, frozen=True):
    empty_state: InitialState
    seeded_genesis: InitialState  # the store that genesis left, with canaries
    primary_states: list[InitialState]  # the snapshots with canaries, or else `seeded_genesis`
    get_large_state: Callable[[], InitialState]  # builds the state on first use


def load_snapshot_state(path: Path, is_one_of_several: bool = False) -> InitialState:
    """Load a snapshot. The clock starts after its newest node, so that the snapshot's age cannot change a verdict."""
    data, store = read_snapshot(path)
    current_time = time.time()
    snapshot_file = str(path) if is_one_of_several else ""
    start_time = (store.get_latest_creation_time(current_time) or current_time) + 1
    name = f"snapshot {snapshot_file}".strip()
    return InitialState(name, spill_if_large(data), store, start_time, is_private=True, snapshot_file=snapshot_file)


def load_snapshot_states(contract: Contract, override_paths: Sequence[Path] = ()) -> list[InitialState]:
    """Load the files and directories in `override_paths`, or else the contract's snapshot."""
    paths = expand_file_paths(override_paths)
    if not paths and contract.store.snapshot:
        paths = [contract.root / contract.store.snapshot]
    return [load_snapshot_state(path, len(paths) > 1) for path in paths]


def create_empty_state(start_time: float) -> InitialState:
    return InitialState("genesis", None, Store(), start_time)


def extract_genesis_state(genesis: Boot) -> InitialState:
    """Return the store that `genesis` saved, or its latest memory dump that has more nodes."""
    memory_dumps = [interval.memory_dump for interval in reversed(genesis.intervals) if interval.memory_dump]
    largest = max([genesis.disk_dump, *memory_dumps], key=lambda dump: len(dump.store.nodes) if dump.store else -1)
    return InitialState("genesis", largest.data, largest.store or Store(), genesis.end_time + 1)


def build_miniature(state: InitialState, executable: bytes, required_ids: Collection[str] = ()) -> InitialState:
    """Return a few nodes of each type, tier, layer and label family, and those whose id is in `executable`."""
    literals = _list_reversed_strings(executable)
    nodes = state.store.nodes
    selected_ids = {node["id"] for node in nodes if _is_literal(node["id"], literals) or node["id"] in required_ids}
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in sorted(nodes, key=lambda node: len(get_field_text(node, "content")) > _MAX_SHORT_CONTENT_LENGTH):
        for attribute, value in _iter_attributes(node, literals):
            groups[attribute][value].append(node["id"])
    for attribute, ids_by_value in groups.items():
        limit = None if attribute == _LITERAL_LABEL else _MAX_VALUE_COUNT
        for ids in sorted(ids_by_value.values(), key=len, reverse=True)[:limit]:
            selected_ids.update(ids[:_NODES_PER_VALUE])
    return replace(_select_nodes(state, selected_ids), name=f"{state.name} in miniature")


def filter_canaries(state: InitialState, predicate: Callable[[Node], bool]) -> InitialState:
    """Return `state` without the canaries for which `predicate` is false."""
    kept_ids = {node["id"] for node in state.store.nodes if node["id"] not in state.canary_ids or predicate(node)}
    return _select_nodes(state, kept_ids)


def _iter_attributes(node: Node, literals: list[str]) -> Iterator[tuple[str, str]]:
    label = get_field_text(node, "label")
    if _is_literal(label, literals):
        yield _LITERAL_LABEL, label
    else:
        yield "label family", re.sub(r"[^\W\d]*\d.*", "", label)
    yield "type", get_node_type(node)
    yield "tier", get_field_text(node, "tier")
    yield "layer", get_field_text(node, "layer_id")


@lru_cache(1)
def _list_reversed_strings(executable: bytes) -> list[str]:
    return sorted(set(executable.decode(errors="replace")[::-1].split("\0")))


def _is_literal(text: str, reversed_strings: list[str]) -> bool:
    """Return whether a string ends with `text`. The linker merges a literal into any string that it is a suffix of."""
    reversed_text = text[::-1]
    index = bisect_left(reversed_strings, reversed_text)
    return index < len(reversed_strings) and reversed_strings[index].startswith(reversed_text)


def _select_nodes(state: InitialState, ids: set[str]) -> InitialState:
    assert state.data is not None
    data = extract_subset(bytes(state.data), ids, state.store)
    return replace(state, data=data, store=parse_store(data, state.store))
