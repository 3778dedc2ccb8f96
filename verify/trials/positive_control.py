"""Make known deletions through the runtime's builtins. A witness is trusted only if it reports them."""

import secrets
import time
from collections.abc import Sequence
from itertools import count, islice

from verify.datamodel.history import StoreDump
from verify.datamodel.runtime_conformance import PositiveControl
from verify.runner.builtin_batch import BuiltinBatch, BuiltinBatchError
from verify.runner.soul_build import SoulBuild
from verify.runtime.builtins import CREATE_NODE_BUILTIN, FORGET_BUILTIN
from verify.runtime.nodes import Node
from verify.trials.canaries import Canary
from verify.trials.initial_states import create_empty_state
from verify.trials.seeding import build_node_arguments

# A shorter id could match any number in a log line: a process id, a count or a time of day.
_MIN_DISTINCTIVE_ID_LENGTH = 5
# With sequential ids, this many nodes before each target give it an id that is no hour, minute or second.
_SEQUENTIAL_ID_FILLER_COUNT = 66
_TARGET_AGES_SECONDS = (0, 40 * 86400)


def run_positive_control(soul: SoulBuild) -> PositiveControl:
    """Delete two nodes that differ in every field that a log line might show, and an id that no node has."""
    try:
        control = _run_control_deletions(soul, filler_count=1)
        if any(len(node["id"]) < _MIN_DISTINCTIVE_ID_LENGTH for node in control.nodes):
            return _run_control_deletions(soul, _SEQUENTIAL_ID_FILLER_COUNT)
    except BuiltinBatchError as error:
        return PositiveControl(str(error))
    return control


def _run_control_deletions(soul: SoulBuild, filler_count: int) -> PositiveControl:
    short_token = secrets.token_hex(4)
    long_token = secrets.token_hex(7)
    start_time = time.time()
    targets = _build_target_arguments(short_token, long_token)
    unknown_id = f"no-such-node-{short_token}"
    with BuiltinBatch(soul, create_empty_state(start_time)) as batch:
        create_calls = _add_create_calls(batch, targets, filler_count, start_time)
        path_before = batch.add_save_call()
        for call in create_calls:
            batch.add_call(FORGET_BUILTIN, {"id": (call,)})
        batch.add_call(FORGET_BUILTIN, {"id": unknown_id})
        path_after = batch.add_save_call()
        batch.run_calls(enable_tap=True)
        before = _index_nodes_by_id(batch.home_directory.read_store_dump(path_before))
        after = _index_nodes_by_id(batch.home_directory.read_store_dump(path_after))
    ids = [batch.results[call] for call in create_calls]
    if not all(ids):
        raise BuiltinBatchError(f"{CREATE_NODE_BUILTIN} returned no id")
    return PositiveControl(
        nodes=tuple({"id": node_id} | arguments for node_id, arguments in zip(ids, targets, strict=True)),
        unknown_id=unknown_id,
        log_lines=tuple(batch.forget_log_lines),
        events=tuple(batch.events),
        saved_ids_before=frozenset(before) or None,
        saved_ids_after=frozenset(after) or None,
        remaining_node_pairs=_pair_remaining_nodes(ids, before, after),
    )


def _build_target_arguments(short_token: str, long_token: str) -> tuple[Node, Node]:
    first = Canary("Memory", f"first{short_token}", f"Apple {long_token} one.")
    second = Canary("Knowledge", f"second{long_token}", f"Zebras {short_token} graze far away")
    return build_node_arguments(first, 1), build_node_arguments(second, 2, ["Episodic"]) | {"tags": '["other"]'}


def _add_create_calls(batch: BuiltinBatch, targets: Sequence[Node], filler_count: int, start_time: float) -> list[int]:
    """Create `targets` between filler nodes, and return the index of each target's call."""
    fillers = (build_node_arguments(Canary("Memory", "bystander", f"Number {n} stays."), n) for n in count())
    calls = []
    for arguments, age_seconds in zip(targets, _TARGET_AGES_SECONDS, strict=True):
        for filler in islice(fillers, filler_count):
            batch.add_call(CREATE_NODE_BUILTIN, filler)
        batch.freeze_time(start_time - age_seconds)
        calls.append(batch.add_call(CREATE_NODE_BUILTIN, arguments, returns_text=True))
        batch.freeze_time(start_time)
    for filler in islice(fillers, filler_count // 2):
        batch.add_call(CREATE_NODE_BUILTIN, filler)
    return calls


def _pair_remaining_nodes(
    ids: Sequence[str], before: dict[str, Node], after: dict[str, Node]
) -> tuple[tuple[Node, Node], ...]:
    return tuple((before[node_id], after[node_id]) for node_id in ids if node_id in before and node_id in after)


def _index_nodes_by_id(dump: StoreDump) -> dict[str, Node]:
    return {node["id"]: node for node in dump.store.nodes} if dump.store else {}
