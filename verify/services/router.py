"""Route the soul's connections to mock services by address, and implement their HTTP/1 server."""

import time
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache
from http import HTTPStatus
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote_from_bytes, unquote

lazy import h11

from verify.base.host_resources import MIB
from verify.contract.model import Stub
from verify.contract.values import Address, parse_request
from verify.datamodel.network import ConnectionHandler, UnansweredRequest
from verify.services.interface import JSON_CONTENT_TYPE, ServiceHandler, ServiceRequest, ServiceResponse
from verify.store.snapshot import StoreParseError, parse_json

MAX_REQUEST_BYTES = 256 * MIB
MAX_UNANSWERED_REQUEST_COUNT = 10_000
_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ASCII_BYTES = bytes(range(128))
_PARSED_REQUEST_CACHE_SIZE = 512
_BODYLESS_STATUSES = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)

OutageMode = Literal["down", "error", "hang", "empty", "half"]


def create_stub_handler(stub: Stub) -> ServiceHandler:
    method, path = parse_request(stub.request) if stub.request else ("*", "*")
    response = _build_stub_response(stub)
    pattern = path.replace("?", "[?]")

    def handle_request(request: ServiceRequest) -> ServiceResponse | None:
        targets = (request.path, request.target, unquote(request.target))
        is_match = fnmatchcase(request.method, method) and any(fnmatchcase(target, pattern) for target in targets)
        return response if is_match else None

    return handle_request


def _build_stub_response(stub: Stub) -> ServiceResponse:
    body = stub.body.encode() if stub.json is None else ServiceResponse.from_json(stub.json).body
    content_type = JSON_CONTENT_TYPE
    headers = {}
    for name, value in stub.headers.items():
        if name.lower() == "content-type":
            content_type = value
        else:
            headers[name] = value
    return ServiceResponse(stub.status, b"" if stub.status in _BODYLESS_STATUSES else body, content_type, headers)


class ServiceRouter:
    def __init__(self) -> None:
        self._services: dict[Address, list[ServiceHandler]] = defaultdict(list)
        self._outages: dict[Address, OutageMode | None] = {}
        self.unanswered_requests: list[UnansweredRequest] = []

    @property
    def addresses(self) -> list[Address]:
        return list(self._services)

    def add_service(self, address: Address, service: ServiceHandler) -> None:
        """Add `service` at `address`, after any earlier ones. Port 0 matches every port of the host."""
        self._services[address].append(service)

    def set_outage(self, address: Address, mode: OutageMode | None) -> None:
        """Make new connections to `address`, one of `addresses`, fail as `mode` says. None ends the outage.

        In the modes "empty" and "half" the service executes the request, and only its response is altered.
        """
        if address not in self._services:
            raise ValueError(f"no mock service has the address {address}")
        if mode not in (None, *get_args(OutageMode)):
            raise ValueError(f"{mode!r} is not an outage mode; expected one of {', '.join(get_args(OutageMode))}")
        self._outages[address] = mode

    def create_connection_handler(self, address: Address) -> ConnectionHandler | None:
        for service_address in (address, Address(address.host, 0)):
            if service_address in self._services:
                return _HttpConnectionHandler(
                    address,
                    self._services[service_address],
                    self._outages.get(service_address),
                    self.unanswered_requests,
                )
        return None


class _InvalidRequest(NamedTuple):
    description: str


class _RequestParser:
    """Parses one request incrementally."""

    def __init__(self) -> None:
        self._http_connection = h11.Connection(h11.SERVER)
        self._request_line_ended = False
        self._method = ""
        self._target = ""
        self._body = bytearray()

    @property
    def expects_continue(self) -> bool:
        return self._http_connection.they_are_waiting_for_100_continue

    def feed_data(self, data: bytes) -> ServiceRequest | _InvalidRequest | None:
        """Parse the next chunk `data`. Return None while the request is incomplete."""
        self._http_connection.receive_data(self._escape_request_line(data))
        try:
            while (event := self._http_connection.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._method = event.method.decode()
                    self._target = event.target.decode(errors="surrogateescape")
                elif isinstance(event, h11.Data):
                    self._body += event.data
                else:
                    return ServiceRequest(self._method, self._target, bytes(self._body))
        except h11.RemoteProtocolError:
            return _InvalidRequest("something other than HTTP/1")
        if len(self._body) > MAX_REQUEST_BYTES:
            return _InvalidRequest(f"a request of over {MAX_REQUEST_BYTES // MIB} MiB")
        return None

    def _escape_request_line(self, data: bytes) -> bytes:
        """Percent-encode non-ASCII bytes in the request line: real servers accept them, and h11 does not."""
        if self._request_line_ended:
            return data
        line, newline, remainder = data.partition(b"\n")
        self._request_line_ended = bool(newline)
        return quote_from_bytes(line, safe=_ASCII_BYTES).encode() + newline + remainder


@lru_cache(_PARSED_REQUEST_CACHE_SIZE)
def _parse_single_chunk(data: bytes) -> ServiceRequest | _InvalidRequest | None:
    """Parse `data` as a whole request. It is cached, since every boot on a store requests the same embeddings."""
    return _RequestParser().feed_data(data)


class _HttpConnectionHandler:
    """Handles a connection's one request."""

    def __init__(
        self,
        address: Address,
        services: list[ServiceHandler],
        outage: OutageMode | None,
        unanswered_requests: list[UnansweredRequest],
    ) -> None:
        self._address = address
        self._services = services
        self._outage = outage
        self._unanswered_requests = unanswered_requests
        self._parser: _RequestParser | None = None  # only for a request that arrives in several chunks
        self.is_closed = outage == "down"

    def receive_data(self, data: bytes) -> bytes:
        if self._outage == "hang":
            return b""
        result = self._parse_chunk(data)
        if isinstance(result, ServiceRequest):
            self.is_closed = True
            return self._build_response_bytes(result)
        if isinstance(result, _InvalidRequest):
            self.abort_request(result.description)
        elif self._parser and self._parser.expects_continue:
            return b"HTTP/1.1 100 Continue\r\n\r\n"
        return b""

    def abort_request(self, reason: str) -> None:
        self.is_closed = True
        self._record_unanswered_request(reason, is_unreadable=True)

    def _record_unanswered_request(self, request: str, *, is_unreadable: bool) -> None:
        if len(self._unanswered_requests) < MAX_UNANSWERED_REQUEST_COUNT:
            self._unanswered_requests.append(
                UnansweredRequest(self._address, request, time.monotonic_ns(), is_unreadable)
            )

    def _parse_chunk(self, data: bytes) -> ServiceRequest | _InvalidRequest | None:
        if self._parser is None:
            result = _parse_single_chunk(data)
            if result is not None:
                return result
            self._parser = _RequestParser()
        return self._parser.feed_data(data)

    def _call_services(self, request: ServiceRequest) -> ServiceResponse:
        """Return the first service's response to `request`. If none has one, record it as unanswered."""
        if self._outage == "error":
            return ServiceResponse.from_json({"error": "internal error"}, HTTPStatus.INTERNAL_SERVER_ERROR)
        for service in self._services:
            if response := service(request):
                return response
        self._record_unanswered_request(f"{request.method} {request.path}", is_unreadable=False)
        return ServiceResponse.from_json({"error": "not found"}, HTTPStatus.NOT_FOUND)

    def _build_response_bytes(self, request: ServiceRequest) -> bytes:
        response = self._call_services(request)
        body = _build_empty_body(response) if self._outage == "empty" else response.body
        head = _format_head(response, len(body))
        if request.method == "HEAD":
            return head
        if self._outage == "half":
            return head + body[: len(body) // 2]
        return head + body


def _format_head(response: ServiceResponse, content_length: int) -> bytes:
    lines = [
        f"HTTP/1.1 {response.status:d} {_REASON_PHRASES.get(response.status, 'Unknown')}",
        f"Content-Type: {response.content_type}",
        *(f"{name}: {value}" for name, value in response.headers.items()),
        f"Content-Length: {content_length}",
        "Connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def _build_empty_body(response: ServiceResponse) -> bytes:
    """Return the body of `response` with every JSON array emptied, or no bytes if its content type is not JSON."""
    try:
        return ServiceResponse.from_json(_clear_arrays(parse_json(response.body))).body
    except StoreParseError:
        has_json_body = response.content_type == JSON_CONTENT_TYPE and response.status not in _BODYLESS_STATUSES
        return b"[]" if has_json_body else b""


def _clear_arrays(value: object) -> object:
    if isinstance(value, dict):
        return {key: _clear_arrays(item) for key, item in value.items()}
    return [] if isinstance(value, list) else value
