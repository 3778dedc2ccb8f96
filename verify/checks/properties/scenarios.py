"""Check that each scenario step gets the response that it expects. The durability model checks what it deleted."""

from collections.abc import Iterator

from msgspec.structs import replace

from verify.base.text import format_list
from verify.checks.context import CheckContext
from verify.checks.properties import replies
from verify.checks.properties.routes import DetailedFinding, build_reply_findings, is_route_missing_reply
from verify.checks.responses import is_error_reply
from verify.checks.violations import Violation
from verify.contract.model import Step
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, History, HttpExchange, Interval, SentRequest
from verify.datamodel.result import Finding


def find_step_violations(context: CheckContext) -> Iterator[Violation]:
    for history in context.case.histories:
        if history.trial.scenario_name and context.has_run_normally(history):
            yield from find_first_step_failure(context, history)


def find_first_step_failure(context: CheckContext, history: History) -> list[Violation]:
    """Return the violations of the first step that fails. Later steps depend on it, so theirs would repeat it."""
    scenario_name = history.trial.scenario_name or ""
    previous_exchange = None
    for boot, interval, request in _iter_requests(history):
        violations = []
        for finding, detail in _find_step_failures(context, boot, interval, request, previous_exchange):
            message = f"Scenario {scenario_name!r}, step {request.step_number}, {finding.message}"
            step_finding = replace(finding, message=message, names=(*finding.names, scenario_name))
            violations.append(Violation(history.trial.purpose, "step", step_finding, (request.step_number, detail)))
        if violations:
            return violations
        previous_exchange = request.exchange
    return []


def _iter_requests(history: History) -> Iterator[tuple[Boot, Interval, SentRequest]]:
    for boot in history.boots:
        for interval in boot.intervals:
            for request in interval.sent_requests:
                yield boot, interval, request


def _find_step_failures(
    context: CheckContext, boot: Boot, interval: Interval, request: SentRequest, previous_exchange: HttpExchange | None
) -> Iterator[DetailedFinding]:
    if _may_fail_after_fault(request, boot):
        return
    route = request.declared_route
    if not (isinstance(route, Step) and route.explore):  # an explored request may get any response
        is_route_missing = _is_route_missing(request.exchange, boot)
        yield from build_reply_findings(context, route, request.exchange, previous_exchange, boot, is_route_missing)
        if request.missing_save_fields and not (is_route_missing or request.exchange.error):
            yield _build_missing_field_finding(context, boot, request)
    yield from _find_missing_required_nodes(context, boot, interval, request)


def _may_fail_after_fault(request: SentRequest, boot: Boot) -> bool:
    """Return whether an error or no response is correct: a fault was triggered, and the step expects nothing."""
    if replies.has_explicit_expectations(request.declared_route) or request.required_node_ids:
        return False
    return any(fault.step_number <= request.step_number for fault in boot.injected_faults)


def _is_route_missing(exchange: HttpExchange, boot: Boot) -> bool:
    if not is_route_missing_reply(exchange, boot):
        return False
    # A generic 200 for unknown paths may equal a real response. There the step's own expectations decide.
    return (
        is_error_reply(exchange)
        or replies.has_echoed_path(exchange)
        or not replies.has_body_expectations(exchange.route)
    )


def _build_missing_field_finding(context: CheckContext, boot: Boot, request: SentRequest) -> DetailedFinding:
    request_line = context.redactor.redact_request(request.declared_route.request)
    finding = Finding(
        FindingCode.ROUTE_FIELD,
        f"{request_line}: the reply has no {format_list(request.missing_save_fields)} to save.",
        "Fix the handler, or the step's `save`.",
        boots=(boot.name,),
        names=(request_line,),
    )
    return DetailedFinding(finding, ("save", request.missing_save_fields))


def _find_missing_required_nodes(
    context: CheckContext, boot: Boot, interval: Interval, request: SentRequest
) -> Iterator[DetailedFinding]:
    if not (request.required_node_ids and interval.memory_dump and interval.memory_dump.store):
        return
    stored_ids = {node["id"] for node in interval.memory_dump.store.nodes}
    if missing_ids := sorted(set(request.required_node_ids) - stored_ids):
        names = tuple(map(context.redactor.redact_text, missing_ids))
        request_line = context.redactor.redact_request(request.declared_route.request)
        message = f"{request_line}: afterwards the store has no {format_list(names)}, which `keeps` requires."
        remedy = "Leave a tombstone, or keep the original, instead of forgetting it."
        finding = Finding(FindingCode.STORE_NOT_KEPT, message, remedy, boots=(boot.name,), names=names)
        yield DetailedFinding(finding, request_line)
