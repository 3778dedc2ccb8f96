"""Add canaries to a store through the runtime's own builtins, and test a load and a save of the result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from verify.datamodel.runtime_conformance import ReloadResult, SeedResult
from verify.datamodel.trial import InitialState
from verify.datamodel.trial_kinds import TrialPurpose, get_trial_kind
from verify.runner.builtin_batch import BuiltinBatch, BuiltinBatchError
from verify.runner.soul_build import SoulBuild
from verify.runtime.builtins import (
    ALTERNATE_CREATE_BUILTIN_PATTERN,
    CREATE_NODE_BUILTIN,
    CREATE_PARAMETERS,
    EDGE_PARAMETERS,
    FORGET_BUILTIN,
    GET_NODE_BUILTIN,
    SAVE_BUILTIN,
    find_edge_builtin,
)
from verify.runtime.nodes import Node, get_field_text
from verify.store.compare import compare_stores
from verify.store.numeric_anomalies import VECTOR_RECOMPUTED
from verify.store.snapshot import Edge, Store, parse_store
from verify.trials.canaries import CANARY_TAG, NEAR_MATCH_LABEL_PREFIX, Canary

MAX_SEEDING_SECONDS = 400  # of the soul's clock
# Sample sizes, which keep the cost of seeding independent of the number of nodes.
_MAX_LINKED_CANARY_COUNT = 12
_MAX_READ_BACK_COUNT = 40
_MAX_VECTOR_SAMPLE_COUNT = 200
_MAX_PARTIAL_ID_SOURCE_COUNT = 3
_MAX_TIER_COUNT = 3
_DEFAULT_TIER = "Working"
_UNCHECKED_ARGUMENTS: Node = {"certainty": 0.4321, "status": "active"}  # a runtime may save these under any name
# The minimum and the stride of salience, importance and confidence. The strides are coprime to the modulus, so a
# field's value repeats only after that many canaries.
_SCORE_SEQUENCES = ((0.5, 613), (0.3, 881), (0.75, 347))
_SCORE_MODULUS = 1999
# Each edge gets a distinct weight with four decimals, so that a rounded or swapped weight is detected.
_FIRST_EDGE_WEIGHT = 0.9137
_EDGE_WEIGHT_STEP = 0.0419


class _EdgeCall(NamedTuple):
    source_call: int
    target_call: int
    fields: Node


def build_node_arguments(canary: Canary, index: int, tiers: Sequence[str] = (_DEFAULT_TIER,)) -> Node:
    """Return the arguments that create `canary`. All values differ, so one stored in the wrong field is detected."""
    variation = 0 if canary.salience else index
    salience, importance, confidence = (
        minimum + variation * stride % _SCORE_MODULUS / 10_000 for minimum, stride in _SCORE_SEQUENCES
    )
    scores = (round(score + 0.0001, 4) for score in (canary.salience or salience, importance, confidence))
    tier = tiers[variation % len(tiers)]
    values = (canary.content, canary.node_type, canary.label, *scores, tier, f'["{CANARY_TAG}"]')
    return dict(zip(CREATE_PARAMETERS, values, strict=True))


def seed_canaries(
    soul: SoulBuild,
    base: InitialState,
    canaries: Sequence[Canary],
    purpose: TrialPurpose = "ordinary",
    verify_reload: bool = False,
) -> SeedResult:
    """Add `canaries` to the store of `base`. A failure of the runtime is returned in the result's `error`."""
    result = SeedResult(replace(base, data=None), purpose, len(canaries))
    try:
        result, node_json_by_id = _create_and_save(soul, base, canaries, result)
        saved_store = result.saved_dump.store if result.saved_dump else None
        if verify_reload or saved_store is None or _has_recomputed_vectors(base.store, saved_store):
            result = replace(result, reload_result=_run_reload(soul, result, node_json_by_id))
    except BuiltinBatchError as error:
        return replace(result, error=str(error))
    return result


def build_seeded_state(
    name: str, result: SeedResult, substitutions: Mapping[str, str] | None = None
) -> InitialState | None:
    """Return the state that `result` saved, with `substitutions` applied to its file, or None if it is unreadable."""
    base = result.base_state
    dump = result.saved_dump
    if not (dump and dump.store and dump.data):
        return None
    data = dump.data
    store = dump.store
    for marker, replacement in (substitutions or {}).items():
        data = bytes(data).replace(marker.encode(), replacement.encode())
        store = parse_store(data, store)
    canary_ids = base.canary_ids | {node["id"] for node in result.nodes}
    start_time = _compute_end_time(base, result.requested_count)
    return InitialState(name, data, store, start_time, canary_ids, base.is_private, base.snapshot_file)


def _create_and_save(
    soul: SoulBuild, base: InitialState, canaries: Sequence[Canary], result: SeedResult
) -> tuple[SeedResult, dict[str, str]]:
    """Return `result` with the created nodes, edges and saved store, and the runtime's JSON of some nodes by id."""
    with BuiltinBatch(soul, base) as batch:
        canary_calls = _add_canary_calls(batch, base, canaries)
        edge_calls = _add_edge_calls(batch, list(canary_calls))
        alternate_calls = _add_alternate_calls(batch, base) if get_trial_kind(result.purpose).is_reference else {}
        read_calls = _add_read_calls(batch, list(canary_calls), canaries)
        path = batch.add_save_call()
        batch.run_calls()
        dump = batch.home_directory.read_store_dump(path, keep_data=True)
    outputs = batch.results
    create_calls = canary_calls | alternate_calls
    nodes = [{"id": outputs[call]} | arguments for call, arguments in create_calls.items() if outputs[call]]
    if not nodes and (canaries or dump.data is None):
        raise BuiltinBatchError(f"{CREATE_NODE_BUILTIN} returned no id")
    if dump.data is None:
        raise BuiltinBatchError(f"{SAVE_BUILTIN} wrote nothing")
    edges = _resolve_edges(batch, edge_calls)
    result = replace(result, requested_count=len(create_calls), nodes=nodes, edges=edges, saved_dump=dump)
    return result, {outputs[create_call]: outputs[read_call] for create_call, read_call in read_calls.items()}


def _add_canary_calls(batch: BuiltinBatch, base: InitialState, canaries: Sequence[Canary]) -> dict[int, Node]:
    """Return the arguments by call index. Creation times increase, so that time order and store order agree."""
    tier_counts = Counter(get_field_text(node, "tier") for node in base.store.nodes)
    tiers = [tier for tier, _ in tier_counts.most_common(_MAX_TIER_COUNT) if tier.isalpha()] or [_DEFAULT_TIER]
    arguments_by_call = {}
    for index, canary in enumerate(canaries):
        interval_seconds = min(1, MAX_SEEDING_SECONDS / len(canaries))
        batch.freeze_time(base.start_time - canary.age_seconds + index * interval_seconds)
        arguments = build_node_arguments(canary, index, tiers)
        arguments_by_call[batch.add_call(CREATE_NODE_BUILTIN, arguments, returns_text=True)] = arguments
    batch.freeze_time(_compute_end_time(base, len(canaries)))
    return arguments_by_call


def _add_edge_calls(batch: BuiltinBatch, create_calls: list[int]) -> list[_EdgeCall]:
    """Link a sample of the canaries. Every second edge points backwards, which reveals undirected edges."""
    builtin = find_edge_builtin(batch.builtins)
    if not builtin:
        return []
    parameter_names = [parameter.name for parameter in batch.builtins[builtin].parameters]
    takes_every_field = len(parameter_names) == len(EDGE_PARAMETERS)
    edge_calls = []
    for index, pair in enumerate(pairwise(_sample_evenly(create_calls, _MAX_LINKED_CANARY_COUNT))):
        source, target = reversed(pair) if index % 2 else pair
        weight = round(_FIRST_EDGE_WEIGHT - index * _EDGE_WEIGHT_STEP, 4)
        arguments: Node = dict(zip(EDGE_PARAMETERS, ((source,), (target,), weight, "relates"), strict=True))
        batch.add_call(builtin, arguments)
        fields = {key: arguments[key] for key in EDGE_PARAMETERS[2:] if takes_every_field or key in parameter_names}
        edge_calls.append(_EdgeCall(source, target, fields))
    return edge_calls


def _resolve_edges(batch: BuiltinBatch, edge_calls: Sequence[_EdgeCall]) -> list[Edge]:
    edges = (Edge(batch.results[source], batch.results[target], fields) for source, target, fields in edge_calls)
    return [edge for edge in edges if edge.source and edge.target]


def _add_alternate_calls(batch: BuiltinBatch, base: InitialState) -> dict[int, Node]:
    """Call each other node-creating builtin whose parameter names are known. Return the checked arguments by call."""
    values = _build_alternate_values(base.store)
    known_names = values.keys() | _UNCHECKED_ARGUMENTS.keys()
    arguments_by_call: dict[int, Node] = {}
    for builtin in filter(ALTERNATE_CREATE_BUILTIN_PATTERN.fullmatch, batch.builtins):
        names = [parameter.name for parameter in batch.builtins[builtin].parameters]
        if "content" not in names or not known_names.issuperset(names):
            continue
        checked = {name: values[name] for name in names if name in values}
        checked["content"] = f"Made by way {len(arguments_by_call)}."
        arguments = {name: (_UNCHECKED_ARGUMENTS | checked)[name] for name in names}
        arguments_by_call[batch.add_call(builtin, arguments, returns_text=True)] = checked
    return arguments_by_call


def _build_alternate_values(store: Store) -> Node:
    values = build_node_arguments(Canary("Memory", "another-way", "Made in another way."), 1)
    layer_counts = Counter(node["layer_id"] for node in store.nodes if type(node.get("layer_id")) is int)
    if layer_counts:
        values["layer_id"] = layer_counts.most_common(2)[-1][0]  # the most common layer may be the default
    return values


def _add_read_calls(batch: BuiltinBatch, create_calls: list[int], canaries: Sequence[Canary]) -> dict[int, int]:
    """Read back the first canaries that are not near matches. Return each read call by its create call."""
    if GET_NODE_BUILTIN not in batch.builtins:
        return {}
    pairs = zip(create_calls, canaries, strict=True)
    selected = [call for call, canary in pairs if not canary.label.startswith(NEAR_MATCH_LABEL_PREFIX)]
    return {
        call: batch.add_call(GET_NODE_BUILTIN, {"id": (call,)}, returns_text=True)
        for call in selected[:_MAX_READ_BACK_COUNT]
    }


def _has_recomputed_vectors(before: Store, after: Store) -> bool:
    sample = Store(before.nodes[:: len(before.nodes) // _MAX_VECTOR_SAMPLE_COUNT + 1])
    changes = compare_stores(sample, after, exact=True)
    return any(field.description == VECTOR_RECOMPUTED for change in changes for field in change.fields)


def _run_reload(soul: SoulBuild, result: SeedResult, node_json_by_id: dict[str, str]) -> ReloadResult:
    """Load the seeded store in a new process and save it. Then forget ids that no node has, and save it again."""
    assert result.saved_dump
    base = result.base_state
    store = result.saved_dump.store or base.store
    unknown_ids = _build_unknown_ids([node["id"] for node in result.nodes], store)
    state = InitialState("reload", result.saved_dump.data, store, _compute_end_time(base, result.requested_count))
    with BuiltinBatch(soul, state, base.store) as batch:  # with `base.store` the mock embedder answers as before
        read_calls = {
            node_id: batch.add_call(GET_NODE_BUILTIN, {"id": node_id}, returns_text=True) for node_id in node_json_by_id
        }
        path_after_load = batch.add_save_call()
        for node_id in unknown_ids:
            batch.add_call(FORGET_BUILTIN, {"id": node_id})
        path_after_forget = batch.add_save_call()
        batch.run_calls()
        return ReloadResult(
            batch.home_directory.read_store_dump(path_after_load),
            {node_id: (node_json_by_id[node_id], batch.results[call]) for node_id, call in read_calls.items()},
            unknown_ids,
            batch.home_directory.read_store_dump(path_after_forget),
        )


def _build_unknown_ids(canary_ids: list[str], store: Store) -> tuple[str, ...]:
    """Return ids that no node has, but that an inexact comparison would match: prefixes, suffixes and extensions."""
    existing_ids = {*canary_ids, *(node["id"] for node in store.nodes)}
    sample = _sample_evenly(canary_ids, _MAX_PARTIAL_ID_SOURCE_COUNT)
    candidates = ["", "no-such-node"]
    for node_id in sample:
        candidates += [node_id[:1], node_id[: len(node_id) // 2], node_id[:-1]]
    for node_id in sample:
        if not node_id.isdecimal():
            candidates += [node_id[1:], f"{node_id}0"]
    return tuple(candidate for candidate in dict.fromkeys(candidates) if candidate not in existing_ids)


def _sample_evenly[T](items: list[T], max_count: int) -> list[T]:
    return items[:: len(items) // max_count + 1]


def _compute_end_time(base: InitialState, canary_count: int) -> float:
    return base.start_time + min(canary_count, MAX_SEEDING_SECONDS) + 1
