"""Wait until a soul is ready, and tell a response that means "still starting" from a final one."""

import time
from http import HTTPStatus

from verify.checks.properties.replies import find_failed_expectations, has_body_expectations
from verify.checks.responses import is_error_reply
from verify.contract.model import Contract, Route
from verify.contract.values import LOOPBACK_HOST, Address
from verify.datamodel.history import HttpExchange
from verify.runner.virtual_clock import SHORT_IDLE_TIMEOUT_SECONDS
lazy from verify.runner.session import BootSession

_CLOCK_ADVANCE_COUNT = 4  # the timeout is covered on the virtual clock in this many parts, with a request after each
_INITIAL_RETRY_DELAY_SECONDS = 0.002


class NotReadyError(Exception):
    """The soul did not become ready. The message gives the reason."""


def wait_for_listener(session: BootSession) -> int:
    """Return the host port to which the sandbox maps the soul's port."""
    soul_build = session.soul_build
    listening_ports = session.process.network.listening_ports
    declared_env = session.trial.get_declared_env(soul_build.contract)
    is_port_declared = soul_build.contract.boot.port or any("{port}" in value for value in declared_env.values())

    def find_host_port() -> int | None:
        host_port = listening_ports.get(Address(LOOPBACK_HOST, soul_build.port))
        if host_port or is_port_declared:
            return host_port
        return next((port for address, port in listening_ports.items() if address.port), None)

    session.wait_until(lambda: find_host_port() or session.output.is_sanitizer_stuck)
    if host_port := find_host_port():
        return host_port
    message = f"it never listened on port {soul_build.port}"
    if listening_ports:
        message += f", only on {', '.join(map(str, listening_ports))}"
    raise NotReadyError(message)


def wait_for_ready_response(session: BootSession) -> HttpExchange:
    """Request `[boot] ready` until the response is final. Raise NotReadyError on a timeout or an exit."""
    route = _get_ready_route(session.soul_build.contract)
    retry_delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
    clock_advance_count = 0
    while True:
        session.process.wait_until_idle(SHORT_IDLE_TIMEOUT_SECONDS)
        exchange = session.perform_exchange(route)
        has_timed_out = time.monotonic() - session.launch_time > session.get_timeout_seconds()
        if _is_server_available(exchange):
            if has_timed_out or not _advance_if_starting(session, exchange):
                return exchange
        elif session.injected_fault_names:
            # The soul may be unavailable for as long as the fault lasts, so the timeout runs on the virtual clock.
            has_timed_out = clock_advance_count == _CLOCK_ADVANCE_COUNT
            clock_advance_count += 1
            _advance_clock(session)
        if has_timed_out or session.process.wait_until(lambda: not session.is_alive, retry_delay_seconds):
            outcome = exchange.error or f"status {exchange.status}"
            raise NotReadyError(f"[boot] ready got {outcome}")
        retry_delay_seconds = min(2 * retry_delay_seconds, SHORT_IDLE_TIMEOUT_SECONDS)


def _get_ready_route(contract: Contract) -> Route:
    """Return the contract's first route, with its headers and expectations, if it requests the ready path."""
    request = f"GET {contract.boot.ready}"
    if contract.route and contract.route[0].request == request:
        return contract.route[0]
    return Route(request)


def _is_server_available(exchange: HttpExchange) -> bool:
    return exchange.status is not None and exchange.status < HTTPStatus.INTERNAL_SERVER_ERROR


def _is_expected_response(exchange: HttpExchange) -> bool:
    if has_body_expectations(exchange.route):
        return not any(find_failed_expectations(exchange, None))
    return not is_error_reply(exchange)


def _advance_clock(session: BootSession) -> None:
    session.virtual_clock.advance_time(session.base_timeout_seconds / _CLOCK_ADVANCE_COUNT)


def _advance_if_starting(session: BootSession, exchange: HttpExchange) -> bool:
    """Return whether the soul may still be starting, and if so advance its clock.

    A soul may listen before its handler is installed, so an unexpected response is final only after the timeout.
    An observed boot establishes that on the virtual clock, which saves the release boot on the same store the wait.
    """
    if _is_expected_response(exchange):
        return False
    trial = session.trial
    clock = session.virtual_clock
    final_responses = session.soul_build.final_readiness_responses
    response_key = (trial.initial_state.name, trial.profile.name if trial.profile else None, exchange.body)
    if clock.elapsed_seconds >= session.base_timeout_seconds and clock.is_idle:
        final_responses.add(response_key)
        return False
    _advance_clock(session)
    return not (session.start.program == "release" and response_key in final_responses)
