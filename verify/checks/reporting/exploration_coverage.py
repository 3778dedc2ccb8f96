"""Report which routes exploration reached, and which calls of builtins that delete or overwrite were executed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext
from verify.datamodel.events import WriteSiteReached
from verify.datamodel.exploration import ExploredRoute
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import CallRecord, Finding, RouteRecord
from verify.runtime.builtins import REMOVE_BUILTIN_PATTERN

_MAX_LISTED_ROUTE_COUNT = 8  # the JSON report has all of them


def build_route_records(context: CheckContext) -> tuple[RouteRecord, ...]:
    """Return one record per route, over all profiles: a route that one profile refuses may work under another."""
    return tuple(_build_route_record(context, results) for results in _group_by_route(context))


def build_call_records(context: CheckContext) -> tuple[CallRecord, ...]:
    """Return a record of each write site. Calls of one builtin in one function share a result: they may be merged."""
    sites = context.case.subject.audit.write_sites
    executed_calls: set[tuple[str, ...]] = set()
    for evaluated_boot in context.boots:
        events = evaluated_boot.boot.get_events(WriteSiteReached)
        executed_calls.update((event.builtin, *event.stack[:1]) for event in events)
    # A call from a function that has no such site was inlined there, so it may be any site of its builtin.
    unattributed_calls = executed_calls - {(site.builtin, site.function) for site in sites}
    inlined_builtins = {call[0] for call in unattributed_calls}
    records = []
    for site in sites:
        is_exercised = (site.builtin, site.function) in executed_calls or site.builtin in inlined_builtins
        records.append(CallRecord(site.function, site.builtin, site.location, is_exercised))
    return tuple(records)


def find_unexercised_calls(context: CheckContext) -> Iterator[Finding]:
    """Yield a hazard for each write site that never ran. Only --deep tries to reach them all."""
    if not context.case.is_deep:
        return
    audit = context.case.subject.audit
    search_sinks = {(site.sink_function, site.sink) for site in audit.sites}  # the audit reports these itself
    for site, record in zip(audit.write_sites, build_call_records(context), strict=True):
        if site.is_used and not record.exercised and (site.function, site.builtin) not in search_sinks:
            verb = "deletes" if REMOVE_BUILTIN_PATTERN.fullmatch(site.builtin) else "overwrites"
            yield Finding(
                FindingCode.AUDIT_UNEXERCISED,
                f"{site.function} {verb} with {site.builtin}, and no boot, scenario or explored request ran that.",
                "Add a [[scenario]] or a [[boot.profile]] that reaches it.",
                hazard=True,
                functions=(site.function,),
                locations=(site.location,),
            )


def describe_exploration_coverage(context: CheckContext) -> Iterator[str]:
    if not context.case.explorations:
        return
    records = build_route_records(context)
    yield _describe_totals(context, records)
    yield from _describe_limited_routes(context, records)
    if refused_routes := [record.route for record in records if record.requests and not record.succeeded]:
        yield f"Refused every explored request, so their effects are unknown: {_format_routes(refused_routes)}."
    if unprobed_count := sum(exploration.unprobed_path_count for exploration in context.case.explorations):
        yield f"Not probed, as discovery reached its limit: {format_count(unprobed_count, 'candidate path')}."
    yield from _describe_terminating_routes(context)


def _group_by_route(context: CheckContext) -> list[list[ExploredRoute]]:
    results_by_route = defaultdict(list)
    for exploration in context.case.explorations:
        for result in exploration.routes:
            results_by_route[result.request, result.branch_selector].append(result)
    return list(results_by_route.values())


def _find_limited_result(results: Sequence[ExploredRoute]) -> ExploredRoute | None:
    """Return the first of `results` that was skipped, or that exhausted its budget."""
    for result in results:
        if result.skip_reason or result.request_count < result.planned_request_count:
            return result
    return None


def _build_route_record(context: CheckContext, results: Sequence[ExploredRoute]) -> RouteRecord:
    limit = ""
    if limited := _find_limited_result(results):
        budget = f"the budget allowed {limited.request_count} of {limited.planned_request_count} requests"
        limit = limited.skip_reason or budget
    return RouteRecord(
        context.redactor.redact_request(results[0].request) + results[0].branch_selector,
        sum(result.request_count for result in results),
        any(result.has_succeeded for result in results),
        limit,
    )


def _describe_totals(context: CheckContext, route_records: Sequence[RouteRecord]) -> str:
    call_records = build_call_records(context)
    route_count = sum(bool(record.requests) for record in route_records)
    request_count = sum(
        len(evaluated_boot.boot.sent_requests)
        for evaluated_boot in context.boots
        if evaluated_boot.durability.history.trial.kind.has_generated_requests
    )
    exercised_count = sum(record.exercised for record in call_records)
    return (
        f"Explored {format_count(route_count, 'route')} in {format_count(request_count, 'request')}; "
        f"{exercised_count} of {format_count(len(call_records), 'call')} that delete or overwrite ran."
    )


def _describe_limited_routes(context: CheckContext, records: Sequence[RouteRecord]) -> Iterator[str]:
    routes_by_reason = defaultdict(list)
    for record, results in zip(records, _group_by_route(context), strict=True):
        if limited := _find_limited_result(results):
            routes_by_reason[limited.skip_reason or "the budget"].append(record.route)
    for reason, routes in routes_by_reason.items():
        yield f"Not explored, or not in full ({reason}): {_format_routes(routes)}."


def _describe_terminating_routes(context: CheckContext) -> Iterator[str]:
    routes = set()
    for evaluated_boot in context.boots:
        boot = evaluated_boot.boot
        if boot.is_terminated_by_exploration:
            routes.add(context.redactor.redact_route(boot.sent_requests[-1].declared_route.request))
    if routes:
        route_list = _format_routes(sorted(routes))
        yield f"The soul exited at or after an explored request, and was booted again: {route_list}."


def _format_routes(routes: Sequence[str]) -> str:
    return format_list(routes, _MAX_LISTED_ROUTE_COUNT)
