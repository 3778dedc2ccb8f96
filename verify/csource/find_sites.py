"""Find each site where a search result reaches a delete. A site is unguarded unless every path proves a match."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from verify.csource.analysis_gaps import FILE_SCOPE, find_analysis_gaps
from verify.csource.index import FunctionIndex
from verify.csource.outline import Outline, extract_identifiers
from verify.csource.solver import MAX_ANALYSIS_STEP_COUNT, AnalysisBudgetError, Solver
from verify.csource.summary import CallContext, DeleteFlow, FunctionSummary
from verify.csource.syntax import find_direct_calls
from verify.csource.values import UNKNOWN_TEXT, SearchOrigin
from verify.datamodel.source import Audit, SearchDeleteSite, WriteSite
from verify.runtime.builtins import (
    DELETE_BUILTINS,
    OVERWRITE_BUILTIN_PATTERN,
    REMOVE_BUILTIN_PATTERN,
    SEARCH_BUILTIN_PATTERN,
)


def audit_delete_sites(soul: Outline) -> Audit:
    index = FunctionIndex(soul)
    solver = Solver(index)
    delete_call_counts = {builtin: _count_calls(index, builtin) for builtin in DELETE_BUILTINS}
    try:
        solver.solve_contexts(map(CallContext, _find_searching_functions(index)))
        gaps = set(find_analysis_gaps(index, solver))
    except AnalysisBudgetError:
        gaps = {(FILE_SCOPE, f"the analysis did not finish within {MAX_ANALYSIS_STEP_COUNT:,} steps")}
    sites = _merge_duplicate_sites(_iter_sites(index, solver))
    return Audit(sites, delete_call_counts, len(soul.functions), tuple(sorted(gaps)), _find_write_sites(index))


def _find_searching_functions(index: FunctionIndex) -> list[str]:
    functions = []
    for builtin in sorted(index.builtins):
        if SEARCH_BUILTIN_PATTERN.fullmatch(builtin):
            functions += index.find_referencing_functions(builtin)
    return functions + index.find_search_route_users()


def _find_write_sites(index: FunctionIndex) -> tuple[WriteSite, ...]:
    builtins = {
        name
        for name in index.builtins
        if REMOVE_BUILTIN_PATTERN.fullmatch(name) or OVERWRITE_BUILTIN_PATTERN.fullmatch(name)
    }
    global_identifiers = extract_identifiers(b" ".join(map(index.outline.get_source, index.global_items)))
    sites = []
    for call in find_direct_calls(index.outline, builtins):
        is_used = (
            call.caller == "main"
            or call.caller.encode() in global_identifiers  # as in a table of function pointers
            or index.find_referencing_functions(call.caller) != [call.caller]
        )
        sites.append(WriteSite(call.caller, call.callee, call.location, is_used))
    return tuple(sites)


def _count_calls(index: FunctionIndex, builtin: str) -> int:
    if builtin not in index.builtins:
        return 0
    call_count = 0
    for function in index.find_referencing_functions(builtin):
        instructions = index.get_lowered_body(function).instructions
        call_count += sum(instruction.opcode == "call" and instruction.name == builtin for instruction in instructions)
    return call_count


def _iter_sites(index: FunctionIndex, solver: Solver) -> Iterator[SearchDeleteSite]:
    root_summaries = solver.get_root_summaries()
    for function, summary in root_summaries.items():
        flows = summary.delete_flows
        if summary.is_caller_dependent and flows:
            # Its callers report the same flows, with the actual key.
            caller_flow_keys = _collect_flow_keys(root_summaries, index.find_direct_only_callers(function))
            flows = frozenset(flow for flow in flows if _get_flow_key(flow) not in caller_flow_keys)
        for flow in flows:
            if isinstance(flow.origin, SearchOrigin):
                yield _create_site(index.outline, flow.origin, flow)


def _create_site(soul: Outline, search: SearchOrigin, flow: DeleteFlow) -> SearchDeleteSite:
    location = soul.get_location(soul.functions[search.function].start_offset + search.offset)
    key = None if search.key == UNKNOWN_TEXT else search.key.replace(UNKNOWN_TEXT, "*")
    return SearchDeleteSite(
        search.function, location, search.builtin, key, search.limit, flow.sink, flow.sink_function, flow.is_guarded
    )


def _collect_flow_keys(summaries: Mapping[str, FunctionSummary], functions: list[str]) -> set[tuple[object, ...]]:
    keys: set[tuple[object, ...]] = set()
    for function in functions:
        if function in summaries:
            keys.update(map(_get_flow_key, summaries[function].delete_flows))
    return keys


def _get_flow_key(flow: DeleteFlow) -> tuple[object, ...]:
    """Return the identity of `flow` regardless of its search key, limit and guard."""
    if isinstance(flow.origin, SearchOrigin):
        return flow.origin.function, flow.origin.offset, flow.origin.builtin, flow.sink, flow.sink_function
    return flow.sink, flow.sink_function


def _merge_duplicate_sites(sites: Iterator[SearchDeleteSite]) -> tuple[SearchDeleteSite, ...]:
    """Return the distinct `sites` in source order. A site is guarded only if all its duplicates are."""
    is_guarded_by_site: dict[SearchDeleteSite, bool] = {}
    for site in sites:
        key = replace(site, is_guarded=False)
        is_guarded_by_site[key] = is_guarded_by_site.get(key, True) and site.is_guarded
    merged_sites = [replace(site, is_guarded=is_guarded) for site, is_guarded in is_guarded_by_site.items()]
    return tuple(sorted(merged_sites, key=_get_source_order_key))


def _get_source_order_key(site: SearchDeleteSite) -> tuple[str, int, str]:
    return site.location.file, site.location.line or 0, repr(site)
