"""What differs between the previous release and this build. It explains a verdict, and never decides one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.reporting.loss_messages import format_call_stack
from verify.checks.rollback.analysis import RollbackAnalysis
from verify.datamodel.events import SearchCompleted
from verify.datamodel.result import Compared, PreviousRelease


class _SearchSite(NamedTuple):
    builtin: str
    key: str | None  # None if it is computed
    function: str


class _Measurements(NamedTuple):
    """For one release, the highest count of each thing in any of its boots."""

    hit_counts: dict[str, int]
    deletion_counts: dict[str, int]
    saved_fields: set[tuple[str, str]]  # the kind of record, and the field's name


def compare_releases(rollback: RollbackAnalysis) -> PreviousRelease:
    previous = rollback.previous
    if previous.case is None:
        return PreviousRelease(previous.name, previous.commit)
    sites = _find_search_sites(rollback)
    boot_pairs = [pair for pair in rollback.second_boots if pair[1].boot.is_ready]
    before = _measure_release(rollback.previous_context, [pair[0] for pair in boot_pairs], sites)
    now = _measure_release(rollback.current_context, [pair[1] for pair in boot_pairs], sites)
    rows = [Compared("search", *row) for row in _join_by_name(before.hit_counts, now.hit_counts)]
    rows += [row for row in _iter_other_rows(rollback, before, now) if row.has_changed]
    sha256 = rollback.previous_context.case.subject.build.sha256
    return PreviousRelease(previous.name, previous.commit, sha256, tuple(rows), tuple(rollback.preexisting_violations))


def _iter_other_rows(rollback: RollbackAnalysis, before: _Measurements, now: _Measurements) -> Iterator[Compared]:
    for name, count_before, count_now in _join_by_name(before.deletion_counts, now.deletion_counts):
        yield Compared("deletions", name, count_before or 0, count_now or 0)
    for row in _join_by_name(_label_public_fields(rollback, before), _label_public_fields(rollback, now)):
        yield Compared("field", *row)
    signatures_before, signatures_now = rollback.previous.builtin_signatures
    for row in _join_by_name(signatures_before, signatures_now):
        yield Compared("builtin", *row)
    calls_before = rollback.previous_context.case.subject.imported_symbols & signatures_before.keys()
    calls_now = rollback.current_context.case.subject.imported_symbols & signatures_now.keys()
    for row in _join_by_name(dict.fromkeys(calls_before, "called"), dict.fromkeys(calls_now, "called")):
        yield Compared("call", *row)


def _label_public_fields(rollback: RollbackAnalysis, measurements: _Measurements) -> dict[str, str]:
    redactors = (rollback.previous_context.redactor, rollback.current_context.redactor)
    return {
        f"{record_kind} {name}": "saved"
        for record_kind, name in measurements.saved_fields
        if any(redactor.is_public(name) for redactor in redactors)
    }


def _join_by_name(
    before: Mapping[str, int | str], now: Mapping[str, int | str]
) -> Iterator[tuple[str, int | str | None, int | str | None]]:
    return ((name, before.get(name), now.get(name)) for name in sorted({*before, *now}))


def _find_search_sites(rollback: RollbackAnalysis) -> set[_SearchSite]:
    """Return the sites that the audit found, and any other search whose hits either release was seen to delete."""
    contexts = (rollback.previous_context, rollback.current_context)
    audit_sites = [site for context in contexts for site in context.case.subject.audit.sites]
    sites = {_SearchSite(site.search, site.key, site.function) for site in audit_sites}
    audited_calls = {(site.builtin, site.function) for site in sites}
    for boot_pair in rollback.second_boots:
        for context, evaluated_boot in zip(contexts, boot_pair, strict=True):
            sites.update(_iter_unaudited_sites(context, evaluated_boot, audited_calls))
    return sites


def _iter_unaudited_sites(
    context: CheckContext, evaluated_boot: EvaluatedBoot, audited_calls: set[tuple[str, str]]
) -> Iterator[_SearchSite]:
    for search in {loss.source_search for loss in evaluated_boot.durability.losses if loss.source_search}:
        if search.stack and audited_calls.isdisjoint((search.builtin, function) for function in search.stack):
            yield _SearchSite(search.builtin, context.redactor.redact_text(search.query, "") or None, search.stack[0])


def _measure_release(
    context: CheckContext, boots: Sequence[EvaluatedBoot], sites: Iterable[_SearchSite]
) -> _Measurements:
    searches = [event for evaluated_boot in boots for event in evaluated_boot.boot.get_events(SearchCompleted)]
    hit_counts = {}
    for site in sites:
        if counts := [len(search.hit_ids) for search in searches if _is_search_at_site(context, search, site)]:
            key = "a computed key" if site.key is None else repr(site.key)
            hit_counts[f"{site.builtin}({key}) in {site.function}"] = max(counts)
    deletion_counts = Counter[str]()
    saved_fields = set()
    for evaluated_boot in boots:
        deletion_counts |= _count_deletions(evaluated_boot)
        saved_fields |= _list_saved_fields(evaluated_boot)
    return _Measurements(hit_counts, deletion_counts, saved_fields)


def _is_search_at_site(context: CheckContext, search: SearchCompleted, site: _SearchSite) -> bool:
    """If the compiler inlined the site's function, the key's literal prefix alone identifies the search."""
    key_prefix = (site.key or "").partition("*")[0]
    if search.builtin != site.builtin or not search.query.startswith(key_prefix):
        return False
    is_inlined = site.function not in context.case.subject.function_names
    return site.function in search.stack or (is_inlined and bool(key_prefix))


def _count_deletions(evaluated_boot: EvaluatedBoot) -> Counter[str]:
    return Counter(format_call_stack(loss.stack) for loss in evaluated_boot.durability.losses if loss.kind == "deleted")


def _list_saved_fields(evaluated_boot: EvaluatedBoot) -> set[tuple[str, str]]:
    store = evaluated_boot.durability.final_store
    if store is None:
        return set()
    records_by_kind = {
        "node": store.nodes,
        "edge": [edge.fields for edge in store.edges],
        "top-level": [store.tables | store.edge_counts_by_section],
    }
    return {(kind, name) for kind, records in records_by_kind.items() for name in set().union(*records)}
