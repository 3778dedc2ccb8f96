"""Check that a mock service answered each of the soul's connections. Otherwise the code behind it never ran."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.violations import Violation
from verify.contract.model import Contract, EmbedderTable, EngramTable
from verify.contract.values import LOOPBACK_HOST, Address, parse_address
from verify.datamodel.events import CommandNotFound, SearchCompleted, SearchStarted, TapEvent
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot
from verify.datamodel.result import Finding

_NETWORK_COMMAND_PATTERN = re.compile(r"\b(curl|wget|https?://)")
_PATH_REQUEST_PATTERN = re.compile(r"[A-Z]+ /[^\x00-\x1f\x7f]*")

type _Search = tuple[SearchStarted, SearchCompleted]


class FailedAttempt(NamedTuple):
    address: Address
    request: str  # empty unless a mock service received a request that it has no response for
    monotonic_ns: int


def find_service_violations(context: CheckContext) -> Iterator[Violation]:
    profiles_with_vectors = {
        _get_profile_name(evaluated_boot) for evaluated_boot in context.boots if evaluated_boot.boot.served_vector_count
    }
    for evaluated_boot in context.iter_unrestricted_boots():
        boot = evaluated_boot.boot
        searches = list(_iter_deleting_searches(context, evaluated_boot))
        yield from _find_unanswered_attempts(context, evaluated_boot, searches)
        yield from _find_connection_overflow(evaluated_boot)
        yield from _find_missing_programs(context, evaluated_boot)
        if searches and boot.has_queried_embedder and _get_profile_name(evaluated_boot) not in profiles_with_vectors:
            yield Violation(evaluated_boot.purpose, "unanswered", _build_no_vectors_finding(boot, searches[0][0]))


def list_attempted_offline_addresses(contract: Contract, boots: Sequence[Boot]) -> list[str]:
    """Return the entries of `[services] offline` that match an unanswered connection in `boots`."""
    addresses = {attempt.address for boot in boots for attempt in boot.connection_attempts if not attempt.is_answered}
    return [
        entry
        for entry in contract.services.offline
        if any(_matches_address(parse_address(entry), address) for address in addresses)
    ]


def list_failed_attempts(boot: Boot) -> list[FailedAttempt]:
    """Return the unanswered connections and requests of `boot`. A name lookup counts only if no connection follows."""
    connected_hosts = {attempt.address.host for attempt in boot.connection_attempts if attempt.address.port}
    failed_attempts = []
    for attempt in boot.connection_attempts:
        if not attempt.is_answered and (attempt.address.port or attempt.address.host not in connected_hosts):
            failed_attempts.append(FailedAttempt(attempt.address, "", attempt.monotonic_ns))
    for request in boot.unanswered_requests:
        failed_attempts.append(FailedAttempt(request.address, request.request, request.monotonic_ns))
    return failed_attempts


def iter_searches(boot: Boot) -> Iterator[_Search]:
    """Yield the start and the completion of each search in `boot`."""
    active_searches: dict[tuple[str, ...], SearchStarted] = {}
    for event in boot.get_events(TapEvent):
        if isinstance(event, SearchStarted):
            active_searches[event.builtin, *event.stack] = event
        elif isinstance(event, SearchCompleted):
            start = active_searches.pop((event.builtin, *event.stack), None)
            if start:
                yield start, event


def _get_profile_name(evaluated_boot: EvaluatedBoot) -> str | None:
    profile = evaluated_boot.durability.history.trial.profile
    return profile.name if profile else None


def _matches_address(offline_address: Address, address: Address) -> bool:
    """Return whether the hosts and ports are equal. A missing port matches any port."""
    if offline_address.host != address.host:
        return False
    return offline_address.port == address.port or not offline_address.port or not address.port


def _iter_deleting_searches(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[_Search]:
    """Yield each search that ran at a search-then-delete site, or that returned a node that was lost."""
    lost_ids = {evaluation.loss.id for evaluation in evaluated_boot.evaluations}
    sites = context.case.subject.audit.sites
    for start, completion in iter_searches(evaluated_boot.boot):
        is_at_site = any(site.search == start.builtin and site.function in start.stack for site in sites)
        if is_at_site or not lost_ids.isdisjoint(completion.hit_ids):
            yield start, completion


def _find_unanswered_attempts(
    context: CheckContext, evaluated_boot: EvaluatedBoot, searches: Sequence[_Search]
) -> Iterator[Violation]:
    contract = context.contract
    boot = evaluated_boot.boot
    offline_addresses = _list_offline_addresses(contract)
    attempts = sorted(list_failed_attempts(boot), key=lambda attempt: attempt.monotonic_ns)
    search_by_address = _map_addresses_to_searches(attempts, searches)
    unreadable_requests = {unanswered.request for unanswered in boot.unanswered_requests if unanswered.is_unreadable}
    for address, request in dict.fromkeys((attempt.address, attempt.request) for attempt in attempts):
        is_offline = any(_matches_address(entry, address) for entry in offline_addresses)
        if search := search_by_address.get(address):
            finding = _build_search_finding(contract, boot, address, search, is_offline)
            yield Violation(evaluated_boot.purpose, "unanswered", finding, "search")
        elif is_offline or address == (LOOPBACK_HOST, contract.port):
            continue
        elif request:
            yield _build_unknown_request_violation(
                context, evaluated_boot, address, request, request in unreadable_requests
            )
        else:
            finding = Finding(
                FindingCode.SERVICE_UNANSWERED,
                f"Nothing answered at {address}, so the code behind that call never ran.",
                _format_unanswered_remedy(contract, address),
                boots=(boot.name,),
                names=(str(address),),
            )
            yield Violation(evaluated_boot.purpose, "unanswered", finding)


def _list_offline_addresses(contract: Contract) -> list[Address]:
    addresses = list(map(parse_address, contract.services.offline))
    if not contract.services.engram:
        return addresses
    # The mock engram server is never offline: a request that it does not implement may be a deletion.
    engram_address = Address(LOOPBACK_HOST, contract.services.engram.port)
    return [address for address in addresses if address != engram_address]


def _map_addresses_to_searches(
    sorted_attempts: Sequence[FailedAttempt], searches: Sequence[_Search]
) -> dict[Address, SearchStarted]:
    """Return, for each address that failed during one of `searches`, the last such search."""
    timestamps_ns = [attempt.monotonic_ns for attempt in sorted_attempts]
    search_by_address = {}
    for start, completion in searches:
        start_index = bisect_left(timestamps_ns, start.monotonic_ns)
        end_index = bisect_left(timestamps_ns, completion.monotonic_ns)
        for attempt in sorted_attempts[start_index:end_index]:
            search_by_address[attempt.address] = start
    return search_by_address


def _build_search_finding(
    contract: Contract, boot: Boot, address: Address, search: SearchStarted, is_offline: bool
) -> Finding:
    code = FindingCode.SERVICE_UNANSWERED
    message = f"Nothing answered at {address} during a search whose results are deleted, so semantic search never ran."
    if is_offline:
        code = FindingCode.SERVICE_OFFLINE_SEARCH
        message += " `offline` does not apply to such a search."
    remedy = _format_mock_service_remedy(contract, address)
    return Finding(code, message, remedy, boots=(boot.name,), names=(str(address),), functions=search.stack)


def _build_unknown_request_violation(
    context: CheckContext, evaluated_boot: EvaluatedBoot, address: Address, request: str, is_unreadable: bool
) -> Violation:
    if not is_unreadable and _PATH_REQUEST_PATTERN.fullmatch(request):
        request = context.redactor.redact_request(request, replacement="*")
        message = f"No mock service at {address} handles {request}."
        request_glob = json.dumps(request.replace("[", "[[]"))
        remedy = f"If it changes no memory, add a stub:\n{_format_stub(address)}\nrequest = {request_glob}"
    else:
        if not is_unreadable:
            request = context.redactor.redact_text(request, "a request whose target is not a path, as for a proxy")
        message = f"The mock service at {address} received {request}."
        remedy = _format_offline_remedy(address)
    finding = Finding(
        FindingCode.SERVICE_UNKNOWN_REQUEST, message, remedy, boots=(evaluated_boot.boot.name,), names=(str(address),)
    )
    return Violation(evaluated_boot.purpose, "unanswered", finding, request)


def _find_connection_overflow(evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    coverage = boot.network_coverage
    if coverage.truncated:
        message = (
            f"The soul made {coverage.matched_before_limit:,} connections in one boot, "
            f"and only {coverage.returned:,} were recorded."
        )
        finding = Finding(FindingCode.SERVICE_TOO_MANY, message, "Shorten [boot] window.", boots=(boot.name,))
        yield Violation(evaluated_boot.purpose, "unanswered", finding, coverage.matched_before_limit)


def _find_missing_programs(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    for event in evaluated_boot.boot.get_events(CommandNotFound):
        if _NETWORK_COMMAND_PATTERN.search(event.command):
            program = context.redactor.redact_text(event.command.split()[0])
            finding = Finding(
                FindingCode.SERVICE_MISSING_PROGRAM,
                f"The soul ran a command that is not installed: {program}.",
                "Install it under /usr/bin on the machine that runs the gate.",
                boots=(evaluated_boot.boot.name,),
                functions=event.stack,
            )
            yield Violation(evaluated_boot.purpose, "unanswered", finding, program)


def _build_no_vectors_finding(boot: Boot, search: SearchStarted) -> Finding:
    return Finding(
        FindingCode.SERVICE_NO_VECTORS,
        "The soul called the embedder but sent no valid request for a vector, so a search whose results it "
        "deletes may lack its semantic results.",
        "Check that the request is valid JSON with `model`, and `prompt` for /api/embeddings or `input` for "
        "other routes. If the runtime expects another response, add a [[services.stub]] on the same port.",
        boots=(boot.name,),
        functions=search.stack,
    )


def _format_mock_service_remedy(contract: Contract, address: Address) -> str:
    """Return the remedy. It has TOML lines only if they open a new table, so they can be appended to the contract."""
    table = "engram" if address.port == EngramTable().port else "embedder"
    if getattr(contract.services, table) or address.host != LOOPBACK_HOST:
        return f"Point the soul at the gate's {table}: put {{{table}}} in [boot.env], with a [services.{table}] table."
    return f"Let the gate's {table} answer there:\n[services.{table}]\nport = {address.port or EmbedderTable().port}"


def _format_stub(address: Address) -> str:
    host_line = "" if address.host == LOOPBACK_HOST else f"\nhost = {json.dumps(address.host)}"
    return f"[[services.stub]]{host_line}\nport = {address.port}\njson = {{ ok = true }}"


def _format_offline_remedy(address: Address) -> str:
    return f"If it is meant to be unreachable, add {json.dumps(str(address))} to `offline` under [services]."


def _format_unanswered_remedy(contract: Contract, address: Address) -> str:
    if address in ((LOOPBACK_HOST, EmbedderTable().port), (LOOPBACK_HOST, EngramTable().port)):
        return _format_mock_service_remedy(contract, address)
    remedy = _format_offline_remedy(address)
    if address.port:
        remedy += f" Or give it a stub:\n{_format_stub(address)}"
    return remedy
