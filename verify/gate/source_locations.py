"""Map the call stack of a finding to source lines. This runs only when a node was lost."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from msgspec.structs import replace

from verify.build.source_facts import PreprocessedSources
from verify.csource.outline import Outline
from verify.csource.syntax import find_direct_calls
from verify.datamodel.events import NodesDropped
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, History
from verify.datamodel.result import Check, Finding, Location, Loss, Search, SiteRecord
from verify.runtime.builtins import DELETE_BUILTINS, FORGET_BUILTIN, HTTP_DELETE_BUILTIN

_MAX_LOCATION_COUNT = 10
_MAX_WRAPPER_BODY_BYTES = 300  # a longer function does more than forward its argument
_MAX_SEARCH_FRAME_COUNT = 3  # the innermost frames, in which an audited search may have selected the deleted nodes


def add_source_locations(
    checks: Sequence[Check], sources: PreprocessedSources, sites: Sequence[SiteRecord], histories: Iterable[History]
) -> tuple[Check, ...]:
    """Return `checks` with locations. The rollback check is unchanged: its functions are the previous release's."""
    locator = _SourceLocator(sources, sites, {boot.name: boot for history in histories for boot in history.boots})
    return tuple(
        check if check.id == "rollback" else replace(check, findings=locator.add_locations(check.findings))
        for check in checks
    )


class _SourceLocator:
    def __init__(self, sources: PreprocessedSources, sites: Sequence[SiteRecord], boots: dict[str, Boot]) -> None:
        self._sources = sources
        self._sites = sites
        self._boot_by_name = boots

    @property
    def _outline(self) -> Outline:
        return self._sources.soul.outline

    def add_locations(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        located = [
            replace(finding, locations=finding.locations or tuple(self._locate_finding(finding)[:_MAX_LOCATION_COUNT]))
            for finding in findings
        ]
        # Gold answers are lost through the other findings of the same check.
        all_locations = dict.fromkeys(location for finding in located for location in finding.locations)
        causes = tuple(all_locations)[:_MAX_LOCATION_COUNT]
        return tuple(
            replace(finding, locations=causes) if finding.code == FindingCode.FORGET_GOLD_ANSWERS else finding
            for finding in located
        )

    def _locate_finding(self, finding: Finding) -> list[Location]:
        if finding.code == FindingCode.FORGET_INEXACT:
            return list(self._locate_definitions(FORGET_BUILTIN))
        deletions = [loss for loss in finding.nodes if loss.kind == "deleted"]
        if deletions and finding.functions:
            return self._locate_deletion(finding, deletions)
        if deletions and finding.code.startswith("forget."):
            return self._locate_all_delete_calls()
        return []

    def _locate_deletion(self, finding: Finding, deletions: Sequence[Loss]) -> list[Location]:
        """Return the innermost delete calls, then the searches, then the calls in the outer frames."""
        calls_by_frame = self._locate_stack(finding.functions, self._find_deleting_builtins(finding, deletions))
        if finding.search and finding.search.functions:
            searches = self._locate_search(finding.search)
        else:
            searches = list(self._locate_audited_searches(finding.functions[:_MAX_SEARCH_FRAME_COUNT]))
        if not calls_by_frame:
            return searches
        innermost, *outer_frames = calls_by_frame
        return [*_sort_after_search(innermost, searches), *searches, *chain.from_iterable(outer_frames)]

    def _find_deleting_builtins(self, finding: Finding, deletions: Sequence[Loss]) -> list[str]:
        """Return the builtins that made `deletions`. The tap sees only a falling node count inside a bulk delete."""
        if all(loss.witnesses == ("engram",) for loss in deletions):
            return [HTTP_DELETE_BUILTIN]
        if "tap" in deletions[0].witnesses:
            return [FORGET_BUILTIN]
        boots = filter(None, map(self._boot_by_name.get, finding.boots))
        events = (event for boot in boots for event in boot.get_events(NodesDropped))
        builtins = dict.fromkeys(event.builtin for event in events if event.stack == finding.functions)
        return list(builtins) or [FORGET_BUILTIN]

    def _locate_stack(self, stack: Sequence[str], builtins: Sequence[str]) -> list[list[Location]]:
        """Return each frame's calls of the next inner one. A wrapper follows its caller, which has the defect."""
        calls_by_frame = [[location for builtin in builtins for location in self._locate_calls(stack[0], builtin)]]
        calls_by_frame += [self._locate_calls(caller, callee) for callee, caller in pairwise(stack)]
        if len(stack) > 1 and self._is_delete_wrapper(stack[0]):
            calls_by_frame[:2] = reversed(calls_by_frame[:2])
        return [locations for locations in calls_by_frame if locations]

    def _is_delete_wrapper(self, function_name: str) -> bool:
        """Return whether the function is short, and deletes an id that is one of its parameters."""
        function = self._outline.functions.get(function_name)
        if not function or function.end_offset - function.body_offset >= _MAX_WRAPPER_BODY_BYTES:
            return False
        declaration = self._outline.get_declaration_head(function)
        for call in find_direct_calls(self._outline, set(DELETE_BUILTINS), {function_name}):
            if call.arguments and (call.arguments[0].text or b"?") in declaration:
                return True
        return False

    def _locate_calls(self, caller: str, callee: str, note: str = "") -> list[Location]:
        """Return the calls of `callee` in `caller`, or else in a function that may have been inlined into `caller`."""
        calls = list(find_direct_calls(self._outline, {callee}, {caller}))
        if not calls:
            identifiers = self._outline.get_identifiers(caller)
            referenced = {identifier.decode(errors="replace") for identifier in identifiers}
            calls = list(find_direct_calls(self._outline, {callee}, referenced))
        if not note:
            note = f"calls {callee}" if len(calls) == 1 else f"may call {callee}"
        return list(dict.fromkeys(replace(call.location, note=f"{call.caller} {note}") for call in calls))

    def _locate_search(self, search: Search) -> list[Location]:
        """Return the calls that may have made `search`, preferring those whose audited key matches its query."""
        note = f"searches: {search.builtin}({json.dumps(search.query, ensure_ascii=False)})"
        locations = self._locate_calls(search.functions[0], search.builtin, note)
        matching_lines = {
            site.location.line
            for site in self._sites
            if site.key and search.query.startswith(site.key.partition("*")[0])
        }
        return [location for location in locations if location.line in matching_lines] or locations

    def _locate_audited_searches(self, functions: Sequence[str]) -> Iterator[Location]:
        for site in self._sites:
            if site.function in functions:
                key = "a computed key" if site.key is None else json.dumps(site.key, ensure_ascii=False)
                yield replace(site.location, note=f"{site.function} searches: {site.search}({key})")

    def _locate_all_delete_calls(self) -> list[Location]:
        """Return every candidate for a deletion that no tap saw, as in a production boot."""
        calls = chain.from_iterable(find_direct_calls(self._outline, {builtin}) for builtin in DELETE_BUILTINS)
        return [replace(call.location, note=f"{call.caller} may call {call.callee}") for call in calls]

    def _locate_definitions(self, builtin: str) -> Iterator[Location]:
        for source in self._sources.runtime:
            if function := source.outline.functions.get(builtin):
                yield replace(source.outline.get_location(function.body_offset), note=f"{builtin} is defined")


def _sort_after_search(calls: Sequence[Location], searches: Sequence[Location]) -> list[Location]:
    """Put the calls after the first search first, since the next one is the likeliest to delete its hits."""
    search_line = searches[0].line if searches else None
    return sorted(calls, key=lambda call: (call.line or 0) < (search_line or 0))
