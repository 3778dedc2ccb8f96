"""Check that the contract's routes exist, and that their responses meet its expectations."""

from collections.abc import Hashable, Iterator, Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.policy import POLICY
from verify.checks.properties import replies
from verify.checks.properties.replies import FailedExpectation
from verify.checks.reporting.redaction import SHOW_CONTENT_HINT
from verify.checks.responses import is_error_reply
from verify.checks.violations import Violation
from verify.contract.model import Route
from verify.contract.values import is_write_request, parse_request
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, HttpExchange
from verify.datamodel.result import Finding
from verify.datamodel.trial import InitialState, ProgramVariant
from verify.runtime.nodes import get_field_text

_EXPECTATION_REMEDY = "Fix the handler, or the expectation in the contract."
_EMPTY_REPLY_REMEDY = (
    "Fix the handler, or state what the route must return: `contains`, `fields`, `equals` or `status`."
)
_MAX_QUOTED_BODY_BYTES = 2000
_MIN_SNAPSHOT_TEXT_LENGTH = 8  # a shorter text could appear in a response by chance
_COMPARED_PREFIX_LENGTH = 64  # a response may hold only a preview of a memory

type _RouteFailure = tuple[Violation, Sequence[Route]]
type _ServedRequests = set[tuple[ProgramVariant, str]]


class DetailedFinding(NamedTuple):
    finding: Finding
    detail: Hashable  # for `Violation.detail`


def select_probed_boots(context: CheckContext) -> list[EvaluatedBoot]:
    """Return the boots whose route probes are checked.

    A repeated write may correctly get another response. So if any route writes, only a trial's first boot counts.
    """
    are_routes_repeatable = not any(is_write_request(route.request) for route in context.contract.route)
    probed_boots = []
    for evaluated_boot in context.boots:
        history = evaluated_boot.durability.history
        if not (context.has_run_normally(history) and evaluated_boot.boot.has_probed_routes):
            continue
        if POLICY[evaluated_boot.purpose]["reply"].severity == "correct":
            continue
        if are_routes_repeatable or evaluated_boot.boot is history.boots[0]:
            probed_boots.append(evaluated_boot)
    return probed_boots


def find_route_violations(context: CheckContext) -> Iterator[Violation]:
    for violation, _ in find_failed_routes(context):
        yield violation


def find_failed_routes(context: CheckContext) -> Iterator[_RouteFailure]:
    """Yield each violation with the routes that it concerns."""
    evaluated_boots = select_probed_boots(context)
    if not evaluated_boots:
        return
    snapshot_requests = _collect_snapshot_dependent_requests(context, evaluated_boots)
    served_requests = _collect_served_requests(evaluated_boots)
    for evaluated_boot in evaluated_boots:
        yield from _find_probe_failures(context, evaluated_boot, snapshot_requests, served_requests)
    for probe_index, route in enumerate(context.contract.route, 1):  # probe 0 is the ready path
        if _is_unconstrained_read(context, route):
            yield from _find_always_empty_reply(context, route, probe_index, evaluated_boots)


def is_route_missing_reply(exchange: HttpExchange, boot: Boot) -> bool:
    """Return whether `exchange` unexpectedly got the response that `boot` gives to an unknown path."""
    if exchange.error or exchange.route.status == HTTPStatus.NOT_FOUND:
        return False
    return replies.is_unknown_path_reply(exchange, boot.unknown_path_probes)


def build_reply_findings(
    context: CheckContext,
    declared_route: Route,
    exchange: HttpExchange,
    previous_exchange: HttpExchange | None,
    boot: Boot,
    is_route_missing: bool,
) -> Iterator[DetailedFinding]:
    redactor = context.redactor
    if exchange.error:
        failures = [FailedExpectation(FindingCode.ROUTE_INCOMPLETE, exchange.error, exchange.error)]
    elif is_route_missing:
        description = f"it gets the same response as an unknown path (status {exchange.status})"
        failures = [FailedExpectation(FindingCode.ROUTE_MISSING, description, exchange.status)]
    else:
        failures = list(replies.find_failed_expectations(exchange, previous_exchange, redactor.is_public))
    if not failures:
        return
    request = redactor.redact_request(declared_route.request, is_route_missing=is_route_missing)
    if redactor.is_disabled:
        remedy = _EXPECTATION_REMEDY
        body = exchange.body[:_MAX_QUOTED_BODY_BYTES].decode(errors="backslashreplace")
    else:
        remedy = f"{_EXPECTATION_REMEDY} {SHOW_CONTENT_HINT}"
        body = ""
    for failure in failures:
        message = f"{request}: {failure.description}."
        finding = Finding(failure.code, message, remedy, boots=(boot.name,), names=(request,), output=body)
        yield DetailedFinding(finding, failure.detail)


def _collect_snapshot_dependent_requests(context: CheckContext, evaluated_boots: Sequence[EvaluatedBoot]) -> set[str]:
    """Return the requests that are answered from the user's snapshot. Another store cannot meet their expectations."""
    requests = set()
    for snapshot in context.case.snapshots:
        snapshot_texts = _collect_snapshot_texts(snapshot)
        for evaluated_boot in evaluated_boots:
            if evaluated_boot.initial_state is not snapshot:
                continue
            for exchange in evaluated_boot.boot.route_probes:
                if exchange.route.needs_snapshot or not snapshot_texts.isdisjoint(_iter_reply_texts(exchange)):
                    requests.add(exchange.route.request)
    return requests


def _collect_snapshot_texts(snapshot: InitialState) -> set[str]:
    nodes = snapshot.store.nodes
    texts = [node["id"] for node in nodes]
    texts += [get_field_text(node, "content")[:_COMPARED_PREFIX_LENGTH] for node in nodes]
    return {text for text in texts if len(text) >= _MIN_SNAPSHOT_TEXT_LENGTH}


def _iter_reply_texts(exchange: HttpExchange) -> Iterator[str]:
    return (str(leaf)[:_COMPARED_PREFIX_LENGTH] for _, leaf in replies.iter_json_leaves(exchange.json))


def _collect_served_requests(evaluated_boots: Sequence[EvaluatedBoot]) -> _ServedRequests:
    """Return each (program, request) whose response differed from that of an unknown path in some boot."""
    served_requests = set()
    for evaluated_boot in evaluated_boots:
        boot = evaluated_boot.boot
        for exchange in boot.route_probes:
            if not replies.is_unknown_path_reply(exchange, boot.unknown_path_probes):
                served_requests.add((boot.start.program, exchange.route.request))
    return served_requests


def _find_probe_failures(
    context: CheckContext, evaluated_boot: EvaluatedBoot, snapshot_requests: set[str], served_requests: _ServedRequests
) -> Iterator[_RouteFailure]:
    boot = evaluated_boot.boot
    probes = boot.route_probes
    missing_probes = [exchange for exchange in probes if _is_route_missing(exchange, boot, served_requests)]
    if len(missing_probes) == len(probes) > 1:
        yield _build_no_handler_failure(context, evaluated_boot)
        return
    for index, exchange in enumerate(probes):
        route = exchange.route
        is_missing = exchange in missing_probes
        if index == 0 and not (is_missing or _has_transport_or_status_error(exchange)):  # the ready path
            continue
        if not _applies_to_store(exchange, evaluated_boot.initial_state, snapshot_requests):
            continue
        for finding, detail in build_reply_findings(context, route, exchange, probes[index - 1], boot, is_missing):
            yield Violation(evaluated_boot.purpose, "reply", finding, detail), [route]


def _has_transport_or_status_error(exchange: HttpExchange) -> bool:
    return bool(exchange.error) or (exchange.status or 0) >= HTTPStatus.BAD_REQUEST


def _applies_to_store(exchange: HttpExchange, initial_state: InitialState, snapshot_requests: set[str]) -> bool:
    """Return whether `exchange` is checked in a boot from `initial_state`, which may lack the user's snapshot."""
    route = exchange.route
    if exchange.error or initial_state.is_private or route.request not in snapshot_requests:
        return True
    return (exchange.status or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR and not route.needs_snapshot


def _is_route_missing(exchange: HttpExchange, boot: Boot, served_requests: _ServedRequests) -> bool:
    if not is_route_missing_reply(exchange, boot):
        return False
    if is_error_reply(exchange) or replies.has_echoed_path(exchange):
        return True
    # Where an unknown path gets a generic 200, a real route may give the same response on an empty store.
    return (boot.start.program, exchange.route.request) not in served_requests


def _build_no_handler_failure(context: CheckContext, evaluated_boot: EvaluatedBoot) -> _RouteFailure:
    routes = [exchange.route for exchange in evaluated_boot.boot.route_probes]
    finding = Finding(
        FindingCode.ROUTE_NO_HANDLER,
        "Every route gets the same response as an unknown path, so no request handler is serving.",
        "Check that the handler's name, as given to the HTTP builtin, is a function that the soul defines.",
        boots=(evaluated_boot.boot.name,),
        names=tuple(dict.fromkeys(context.redactor.redact_request(route.request) for route in routes)),
    )
    return Violation(evaluated_boot.purpose, "reply", finding), routes


def _is_unconstrained_read(context: CheckContext, route: Route) -> bool:
    """Return whether `route` is a GET with no expectation, which would pass even if it never returned data."""
    method, target = parse_request(route.request)
    return method == "GET" and not replies.has_explicit_expectations(route) and target != context.contract.boot.ready


def _find_always_empty_reply(
    context: CheckContext, route: Route, probe_index: int, evaluated_boots: Sequence[EvaluatedBoot]
) -> Iterator[_RouteFailure]:
    exchanges = []
    for evaluated_boot in evaluated_boots:
        exchange = evaluated_boot.boot.route_probes[probe_index]
        # Another successful status, such as 204, may correctly have no body.
        if exchange.status != HTTPStatus.OK or is_route_missing_reply(exchange, evaluated_boot.boot):
            return
        exchanges.append(exchange)
    request = context.redactor.redact_request(route.request)
    if not any(exchange.body.strip() for exchange in exchanges):
        message = f"{request}: the reply has no body."
        finding = Finding(FindingCode.ROUTE_EMPTY, message, _EMPTY_REPLY_REMEDY, names=(request,))
        yield Violation("ordinary", "reply", finding), [route]
    elif all(exchange.json in ([], {}) for exchange in exchanges) and _has_matching_memory(route, evaluated_boots):
        message = f"{request}: it returned no results in any boot, though a memory contains its query."
        finding = Finding(FindingCode.ROUTE_FINDS_NOTHING, message, _EMPTY_REPLY_REMEDY, names=(request,))
        yield Violation("ordinary", "weakness", finding), [route]


def _has_matching_memory(route: Route, evaluated_boots: Sequence[EvaluatedBoot]) -> bool:
    """Return whether a memory in an initial store contains a non-numeric query value of `route`."""
    _, target = parse_request(route.request)
    query_values = [value for _, value in parse_qsl(target.partition("?")[2]) if not value.isdecimal()]
    stores = {boot.initial_state.name: boot.initial_state.store for boot in evaluated_boots}
    for value in query_values:
        for store in stores.values():
            if any(value in get_field_text(node, "content") for node in store.nodes):
                return True
    return False
