"""Send HTTP requests to a soul in its sandbox, each on a new connection."""

import gzip
import io
import json
import re
import socket
import time
import zlib
from collections.abc import Buffer, Callable
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import Any
from urllib.parse import quote

from verify.contract.model import Route
from verify.contract.values import LOOPBACK_HOST, parse_request
from verify.datamodel.history import REPLY_TIMEOUT_MESSAGE, HttpExchange
from verify.store.snapshot import StoreParseError, parse_json

MAX_RESPONSE_BYTES = 256 << 20
_READ_BYTES = 1 << 16
_DEFAULT_HEADERS = frozendict({"User-Agent": "verify-soul-contract", "Accept": "*/*", "Connection": "close"})
_UNESCAPED_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_JSON_PREFIX = re.compile(rb'\s*(\{|\[\s*([{"]|$))')
_SUPPORTED_CODINGS = frozenset({"gzip", "x-gzip", "deflate"})
_GZIP_MAGIC = b"\x1f\x8b"


class BodyError(Exception):
    """The response body is truncated, corrupt or too large."""


class _DeadlineReader(io.RawIOBase):
    """Applies the timeout of `connection` to all reads together, so a server that sends slowly cannot extend it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb", buffering=0)
        timeout = connection.gettimeout()
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self.reached_eof = False

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def readinto(self, buffer: Buffer) -> int | None:
        if self._deadline is not None:
            remaining_seconds = self._deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise TimeoutError("the response deadline has passed")
            self._connection.settimeout(remaining_seconds)
        byte_count = self._stream.readinto(buffer)
        self.reached_eof = byte_count == 0
        return byte_count

    def close(self) -> None:
        self._stream.close()
        super().close()


class FinalResponse(HTTPResponse):
    """The response that follows all interim (1xx) responses. It must arrive in full within the socket's timeout."""

    def __init__(self, connection: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(connection, *arguments, **options)
        self._reader = _DeadlineReader(connection)
        self.fp.close()
        self.fp = io.BufferedReader(self._reader)

    def begin(self, **options: Any) -> None:
        super().begin(**options)
        # 101 is final: the bytes after it belong to another protocol.
        while self.status < HTTPStatus.OK and self.status != HTTPStatus.SWITCHING_PROTOCOLS:
            self.headers = None  # type: ignore[assignment]  # begin() returns early unless this is None
            super().begin(**options)
        if self._reader.reached_eof:  # http.client accepts EOF in place of the blank line after the headers
            raise IncompleteRead(b"")


def parse_content_codings(header: str) -> list[str]:
    """Return the codings in a Content-Encoding `header`, or an empty list if any of them is unsupported."""
    names = (name.strip().lower() for name in header.split(","))
    codings = [name for name in names if name not in ("", "identity")]
    return codings if _SUPPORTED_CODINGS.issuperset(codings) else []


def decompress_body(body: bytes, codings: list[str]) -> bytes:
    """Remove `codings` from `body`, last first. An empty body, as in a response to HEAD, has nothing to remove."""
    for coding in reversed(codings):
        try:
            body = _decompress_stream(body) if body else body
        except EOFError as error:
            raise BodyError(f"the reply was cut off after {len(body):,} bytes of {coding} data") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise BodyError(f"the reply's {coding} data is corrupt") from error
        if len(body) > MAX_RESPONSE_BYTES:
            raise BodyError(f"the reply's {coding} data expands to more than {MAX_RESPONSE_BYTES:,} bytes")
    return body


def _decompress_stream(data: bytes) -> bytes:
    """Decompress `data` by its header, since servers send gzip, zlib and raw DEFLATE under the name `deflate`."""
    if data.startswith(_GZIP_MAGIC):
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as members:
            return members.read(MAX_RESPONSE_BYTES + 1)
    decompressor = zlib.decompressobj(zlib.MAX_WBITS if _has_zlib_header(data) else -zlib.MAX_WBITS)
    output = decompressor.decompress(data, MAX_RESPONSE_BYTES + 1)
    if not decompressor.eof and len(output) <= MAX_RESPONSE_BYTES:
        raise EOFError
    return output


def _has_zlib_header(data: bytes) -> bool:
    """Check the compression method and the header checksum of RFC 1950, section 2.2."""
    return data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0


def send_http_request(
    route: Route,
    connect: Callable[[], socket.socket],
    port: int,
    timeout: float,
    on_sent: Callable[[], object] = lambda: None,
) -> HttpExchange:
    """Send `route`. The whole response must arrive within `timeout` seconds after `on_sent` returns."""
    start_time = time.monotonic()
    connection = HTTPConnection(LOOPBACK_HOST, port)
    connection.response_class = FinalResponse
    try:
        connection.sock = connect()
        connection.sock.settimeout(timeout)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _send_request(connection, route)
        on_sent()
        with connection.getresponse() as response:
            codings = parse_content_codings(response.getheader("Content-Encoding", ""))
            body = decompress_body(_read_body(response), codings)
    except BodyError as error:
        return HttpExchange(route, error=str(error))
    except TimeoutError:
        return HttpExchange(route, error=REPLY_TIMEOUT_MESSAGE)
    except HTTPException, OSError, ValueError:
        return HttpExchange(route, error="no HTTP reply came")
    finally:
        connection.close()
    json_value = None
    json_error = None
    try:
        json_value = parse_json(body)
    except StoreParseError as error:
        if _JSON_PREFIX.match(body):
            json_error = f"the reply's JSON is broken: {error}"
    duration_seconds = time.monotonic() - start_time
    return HttpExchange(route, response.status, body, json_value, json_error, duration_seconds)


def _send_request(connection: HTTPConnection, route: Route) -> None:
    method, path = parse_request(route.request)
    path = _UNESCAPED_PERCENT.sub("%25", path.partition("#")[0])
    target = quote(path, safe="!$%&'()*+,/:;=?@[]~", errors="replace")
    default_headers = dict(_DEFAULT_HEADERS)
    body = None
    if route.json is not None:
        default_headers["Content-Type"] = "application/json"
        body = json.dumps(route.json, ensure_ascii=False, separators=(",", ":"), default=str).encode(errors="replace")
    overridden_names = set(map(str.lower, route.headers))
    headers = {name: value for name, value in default_headers.items() if name.lower() not in overridden_names}
    headers |= route.headers
    # A server may reject a large body, and close the connection, before all of it is sent.
    with suppress(BrokenPipeError, ConnectionResetError):
        connection.request(method, target, body, headers)


def _read_body(response: HTTPResponse) -> bytes:
    body = bytearray()
    try:
        while chunk := response.read1(_READ_BYTES):
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                raise BodyError(f"the reply had not ended after {len(body):,} bytes")
        if response.length:
            raise IncompleteRead(b"", response.length)
    except TimeoutError as error:
        raise BodyError(f"the reply had not ended after {len(body):,} bytes") from error
    except (HTTPException, OSError, ValueError) as error:
        raise BodyError(f"the reply was cut off after {len(body):,} bytes") from error
    return bytes(body)
