"""Report the call sites that delete what a search returned, and whether any boot executed them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from verify.base.text import format_count
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import HttpDeleteSent, NodeForgotten, SearchStarted, TapEvent
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot
from verify.datamodel.result import Check, Finding, SiteRecord, build_check
from verify.datamodel.source import Audit, SearchDeleteSite
from verify.runtime.builtins import DELETE_BUILTINS, FORGET_BUILTIN, SEARCH_BUILTIN_PATTERN

_GUARD_REMEDY = 'Before the delete, compare the hit with the key:\nif (str_eq(json_get(hit, EL_STR("label")), key)) ...'


class _ExecutedCalls:
    """The distinct searches and call stacks that the tap recorded in some boots."""

    def __init__(self, boots: Sequence[Boot], function_names: Collection[str]) -> None:
        self._function_names = function_names
        self._searches: set[tuple[str, str]] = set()
        self._calls: set[tuple[type[TapEvent], tuple[str, ...]]] = set()
        for boot in boots:
            self._searches.update((event.builtin, event.query) for event in boot.get_events(SearchStarted))
            self._calls.update((type(event), event.stack) for event in boot.get_events(TapEvent))

    def has_exercised(self, site: SearchDeleteSite) -> bool:
        return self._has_searched(site) and self._has_deleted(site)

    def _has_searched(self, site: SearchDeleteSite) -> bool:
        if not SEARCH_BUILTIN_PATTERN.fullmatch(site.search):  # the tap does not record this builtin
            return True
        key_prefix = (site.key or "").partition("*")[0]
        return any(builtin == site.search and query.startswith(key_prefix) for builtin, query in self._searches)

    def _has_deleted(self, site: SearchDeleteSite) -> bool:
        sink_type = NodeForgotten if site.sink == FORGET_BUILTIN else HttpDeleteSent
        may_be_inlined = site.function not in self._function_names
        stacks = (stack for event_type, stack in self._calls if event_type is sink_type)
        return any(may_be_inlined or site.function in stack for stack in stacks)


def build_site_records(
    audit: Audit, boots: Sequence[Boot] | None, function_names: Collection[str] = ()
) -> tuple[SiteRecord, ...]:
    """Return a record of each site in `audit`. `exercised` is None if `boots` is None.

    `function_names` are the functions that can appear in a call stack. The compiler may have inlined the others.
    """
    executed_calls = _ExecutedCalls(boots or (), function_names)
    return tuple(
        SiteRecord(
            site.function,
            site.location,
            site.search,
            site.key,
            site.limit,
            site.sink,
            site.is_guarded,
            exercised=None if boots is None else executed_calls.has_exercised(site),
        )
        for site in audit.sites
    )


def check_audit(
    audit: Audit,
    sites: Sequence[SiteRecord],
    imported_symbols: Collection[str],
    strict: bool,
    extra_findings: Iterable[Finding] = (),
) -> Check:
    findings = [finding for site in sites for finding in _find_site_hazards(site)]
    findings.extend(extra_findings)
    findings.sort(key=lambda finding: finding.code != FindingCode.AUDIT_RECALL_FEEDS_DELETE)
    gap_findings = list(_find_analysis_gaps(audit, imported_symbols))
    unanalysed_count = len({finding.functions for finding in gap_findings})
    analysed_count = max(audit.function_count - unanalysed_count, 0)
    coverage = Coverage(
        source="the soul's functions",
        query="a search's result reaching a delete",
        matched_before_limit=audit.function_count,
        returned=analysed_count,
        truncated=analysed_count < audit.function_count,
        provenance="the syntax tree of the preprocessed soul",
    )
    return build_check("audit", _summarize_sites(sites), [coverage], findings + gap_findings, strict)


def _summarize_sites(sites: Sequence[SiteRecord]) -> str:
    summary = f"{format_count(len(sites), 'search-then-delete site')}; {sum(site.guarded for site in sites)} guarded"
    if sites and sites[0].exercised is not None:
        summary += f", {sum(bool(site.exercised) for site in sites)} exercised"
    return summary


def _find_analysis_gaps(audit: Audit, imported_symbols: Collection[str]) -> Iterator[Finding]:
    remedy = "Call delete builtins directly, in plain C, or review this by hand and [[accept]] it."
    for builtin in DELETE_BUILTINS:
        if builtin in imported_symbols and not audit.delete_call_counts.get(builtin):
            message = (
                f"The audit may have missed a site: {builtin} is imported by the compiled soul, "
                "and no call of it was found."
            )
            yield Finding(FindingCode.AUDIT_BLIND, message, remedy, hazard=True, functions=(builtin,))
    for function, reason in audit.analysis_gaps:
        message = f"The audit could not fully analyse {function}: {reason}."
        yield Finding(FindingCode.AUDIT_BLIND, message, remedy, hazard=True, functions=(function,))


def _find_site_hazards(site: SiteRecord) -> Iterator[Finding]:
    if not site.guarded and "recall" in site.search:
        problem = "and recall returns neighbours by design"
        yield _build_site_hazard(site, FindingCode.AUDIT_RECALL_FEEDS_DELETE, problem, _GUARD_REMEDY)
    elif not site.guarded:
        yield _build_site_hazard(site, FindingCode.AUDIT_UNGUARDED, "with no exact match", _GUARD_REMEDY)
    if site.exercised is False:
        remedy = "Add a [[scenario]] that reaches it"
        remedy += "." if site.sink == FORGET_BUILTIN else ", or a [[boot.profile]] that gives the soul {engram}."
        yield _build_site_hazard(site, FindingCode.AUDIT_UNEXERCISED, "and no boot or scenario ran that", remedy)


def _build_site_hazard(site: SiteRecord, code: FindingCode, problem: str, remedy: str) -> Finding:
    key = "a computed key" if site.key is None else repr(site.key)
    verb = "deletes" if site.sink == FORGET_BUILTIN else "deletes over HTTP"
    message = f"{site.function} {verb} what {site.search}({key}, {site.limit or '?'}) returns, {problem}."
    return Finding(code, message, remedy, hazard=True, functions=(site.function,), locations=(site.location,))
