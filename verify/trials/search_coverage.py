"""Measure whether the runtime's searches find the oldest nodes of a full store like the newest, also after a load."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from verify.datamodel.runtime_conformance import SearchCoverage
from verify.runner.builtin_batch import BuiltinBatch, BuiltinBatchError
from verify.runner.soul_build import SoulBuild
from verify.runtime.builtins import CREATE_NODE_BUILTIN, find_index_builtins, find_text_search_builtins
from verify.trials.canaries import Canary
from verify.trials.initial_states import create_empty_state
from verify.trials.seeding import build_node_arguments

_OLDEST_WORDS = ("quillomar", "vandrexy", "zubwickle")
_NEWEST_WORDS = ("jompfylt", "kwazzerin", "plixtoven")
_ALL_WORDS = (*_OLDEST_WORDS, *_NEWEST_WORDS)
_SEARCH_LIMIT = 10
# Filler nodes between a probe and each end of the store. Without them, a search that merely lists the first or the
# last nodes would appear to find the probe.
_MARGIN_NODE_COUNT = 20
_SALIENCE = 0.5  # the same for every node, so that it does not affect ranking


def measure_search_coverage(soul: SoulBuild, node_count: int) -> list[SearchCoverage]:
    """Return one result per search builtin, or none if the calls fail: the positive control reports that."""
    if not find_text_search_builtins(soul.source_facts.builtins):
        return []
    try:
        return _run_searches(soul, node_count)
    except BuiltinBatchError:
        return []


def _run_searches(soul: SoulBuild, node_count: int) -> list[SearchCoverage]:
    state = create_empty_state(time.time())
    first_time = state.start_time - node_count
    with BuiltinBatch(soul, state) as batch:
        _add_filler_nodes(batch, range(_MARGIN_NODE_COUNT), first_time)
        create_calls = _add_probe_nodes(batch, _OLDEST_WORDS)
        _add_filler_nodes(batch, range(_MARGIN_NODE_COUNT, 2 * _MARGIN_NODE_COUNT), first_time)
        small_store_calls = _add_search_calls(batch, soul, _OLDEST_WORDS)
        _add_filler_nodes(batch, range(2 * _MARGIN_NODE_COUNT, node_count - _MARGIN_NODE_COUNT), first_time)
        create_calls |= _add_probe_nodes(batch, _NEWEST_WORDS)
        _add_filler_nodes(batch, range(node_count - _MARGIN_NODE_COUNT, node_count), first_time)
        full_store_calls = _add_search_calls(batch, soul, _ALL_WORDS)
        path = batch.add_save_call()
        batch.run_calls()
        data = batch.home_directory.read_file(path)
    with BuiltinBatch(soul, replace(state, data=data)) as reload_batch:
        reloaded_store_calls = _add_search_calls(reload_batch, soul, _ALL_WORDS)
        reload_batch.run_calls()
    id_by_word = {word: batch.results[call] for word, call in create_calls.items()}

    def collect_hit_ids(source: BuiltinBatch, call_by_word: dict[str, int]) -> frozenset[str]:
        words = (word for word, call in call_by_word.items() if _format_probe_content(word) in source.results[call])
        return frozenset(id_by_word[word] for word in words)

    return [
        SearchCoverage(
            builtin,
            node_count,
            oldest_ids=frozenset(id_by_word[word] for word in _OLDEST_WORDS),
            newest_ids=frozenset(id_by_word[word] for word in _NEWEST_WORDS),
            small_store_hit_ids=collect_hit_ids(batch, small_store_calls[builtin]),
            full_store_hit_ids=collect_hit_ids(batch, full_store_calls[builtin]),
            reloaded_store_hit_ids=collect_hit_ids(reload_batch, reloaded_store_calls[builtin]),
        )
        for builtin in small_store_calls
    ]


def _add_filler_nodes(batch: BuiltinBatch, indexes: range, first_time: float) -> None:
    for index in indexes:
        batch.freeze_time(first_time + index)
        filler = Canary("Memory", "note", f"Item {index}.", salience=_SALIENCE)
        batch.add_call(CREATE_NODE_BUILTIN, build_node_arguments(filler, index))


def _add_probe_nodes(batch: BuiltinBatch, words: Sequence[str]) -> dict[str, int]:
    call_by_word = {}
    for word in words:
        probe = Canary("Memory", "note", _format_probe_content(word), salience=_SALIENCE)
        call_by_word[word] = batch.add_call(CREATE_NODE_BUILTIN, build_node_arguments(probe, 0), returns_text=True)
    return call_by_word


def _format_probe_content(word: str) -> str:
    """Return `word` twice, so that a result that only echoes the query is not a hit."""
    return f"{word} {word}"


def _add_search_calls(batch: BuiltinBatch, soul: SoulBuild, words: Sequence[str]) -> dict[str, dict[str, int]]:
    """Rebuild any index and search for each of `words`. Return the call indexes by builtin and word."""
    for builtin in find_index_builtins(batch.builtins, soul.source_facts.called_builtins):
        batch.add_call(builtin, {})
    return {
        builtin: {
            word: batch.add_call(builtin, {"query": word, "limit": _SEARCH_LIMIT}, returns_text=True) for word in words
        }
        for builtin in find_text_search_builtins(batch.builtins)
    }
