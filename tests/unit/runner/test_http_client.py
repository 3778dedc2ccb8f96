"""The gate's client and the Python API's session, against a loopback server that sends fixed bytes."""

import gzip
import itertools
import socket
import threading
import zlib
from contextlib import contextmanager, suppress

import pytest
import requests

from verify.api.http import SoulSession
from verify.contract.model import Route
from verify.datamodel.history import REPLY_TIMEOUT_MESSAGE
from verify.runner import http_client

BODY = b'{"items":[1,2,3]}'
GZIP_BODY = gzip.compress(BODY)
ZLIB_BODY = zlib.compress(BODY)
RAW_DEFLATE_BODY = zlib.compress(BODY, wbits=-zlib.MAX_WBITS)
TWO_MEMBERS = gzip.compress(BODY[:5]) + gzip.compress(BODY[5:])
EARLY_HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nContent-Encoding: gzip\r\n\r\n"
TIMEOUT_SECONDS = 30
SHORT_TIMEOUT_SECONDS = 0.3


def build_response(body, coding="identity", status=200):
    return f"HTTP/1.1 {status} X\r\ncontent-encoding: {coding}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


@contextmanager
def serve_chunks(chunks):
    """Yield a connect function and the port of a server that answers one request with `chunks`."""

    def send_chunks():
        with suppress(ConnectionError), listener.accept()[0] as connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            for chunk in chunks:
                connection.sendall(chunk)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=send_chunks, daemon=True)
        thread.start()
        yield lambda: socket.create_connection(listener.getsockname()), listener.getsockname()[1]
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()


def fetch_with_client(chunks, method="GET", timeout=TIMEOUT_SECONDS):
    with serve_chunks(chunks) as (connect, port):
        return http_client.send_http_request(Route(f"{method} /"), connect, port, timeout)


def fetch_with_session(chunks, method="GET", timeout=TIMEOUT_SECONDS):
    with serve_chunks(chunks) as (connect, port), SoulSession(connect, port, lambda: timeout) as session:
        return session.request(method, "/")


def generate_slow_chunks(prefix, chunk):
    yield prefix
    while not threading.Event().wait(0.02):
        yield chunk


@pytest.mark.parametrize(
    ("response", "method", "status", "body"),
    [
        (build_response(GZIP_BODY, "gzip"), "GET", 200, BODY),
        (build_response(GZIP_BODY, "GZip"), "GET", 200, BODY),
        (build_response(GZIP_BODY, "x-gzip"), "GET", 200, BODY),
        (build_response(TWO_MEMBERS, "gzip"), "GET", 200, BODY),
        (build_response(ZLIB_BODY, "deflate"), "GET", 200, BODY),
        (build_response(RAW_DEFLATE_BODY, "Deflate"), "GET", 200, BODY),
        (build_response(gzip.compress(ZLIB_BODY), "deflate, gzip"), "GET", 200, BODY),
        (build_response(gzip.compress(b""), "gzip"), "GET", 200, b""),
        (build_response(b"", "gzip"), "GET", 200, b""),
        (build_response(b"", "gzip", 204), "GET", 204, b""),
        (build_response(GZIP_BODY, "gzip").removesuffix(GZIP_BODY), "HEAD", 200, b""),
        (b"HTTP/1.0 200 OK\r\n\r\n" + BODY, "GET", 200, BODY),
        (EARLY_HINTS + build_response(BODY, status=500), "GET", 500, BODY),
        (
            b"HTTP/1.1 102 X\r\n\r\nHTTP/1.1 100 X\r\n\r\nHTTP/1.1 199 X\r\n\r\n" + build_response(BODY),
            "GET",
            200,
            BODY,
        ),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", "GET", 101, b""),
    ],
    ids=itertools.count(),
)
def test_http_clients_decode_complete_response(response, method, status, body):
    exchange = fetch_with_client([response], method)
    assert (exchange.status, exchange.body, exchange.error) == (status, body, None)
    session_response = fetch_with_session([response], method)
    assert (session_response.status_code, session_response.content) == (status, body)
    assert b"".join(session_response.iter_content(4)) == body


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (build_response(GZIP_BODY[:-1], "gzip"), "cut off"),
        (build_response(GZIP_BODY[:-8], "GZIP"), "cut off"),
        (build_response(TWO_MEMBERS[:-4], "gzip"), "cut off"),
        (build_response(ZLIB_BODY[:-4], "deflate"), "cut off"),
        (build_response(RAW_DEFLATE_BODY[:-2], "deflate"), "cut off"),
        (build_response(gzip.compress(ZLIB_BODY[:-1]), "deflate, gzip"), "cut off"),
        (build_response(GZIP_BODY, "gzip")[:-1], "cut off"),
        (build_response(GZIP_BODY[:-8] + bytes(8), "gzip"), "corrupt"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n", "cut off"),
        (b"HTTP/1.1 200 OK\r\nContent-Le", "no HTTP reply"),
        (EARLY_HINTS, "no HTTP reply"),
    ],
    ids=itertools.count(),
)
def test_http_clients_reject_incomplete_response(response, expected_error):
    exchange = fetch_with_client([response])
    assert exchange.status is None
    assert expected_error in exchange.error
    with pytest.raises(requests.RequestException):
        fetch_with_session([response])


@pytest.mark.parametrize(("body", "coding"), [(GZIP_BODY, "gzip"), (ZLIB_BODY, "deflate")], ids=["gzip", "deflate"])
def test_decompress_body_limits_output_size(monkeypatch, body, coding):
    monkeypatch.setattr(http_client, "MAX_RESPONSE_BYTES", len(BODY))
    assert http_client.decompress_body(body, [coding]) == BODY
    monkeypatch.setattr(http_client, "MAX_RESPONSE_BYTES", len(BODY) - 1)
    with pytest.raises(http_client.BodyError, match="expands"):
        http_client.decompress_body(body, [coding])


@pytest.mark.parametrize(
    ("prefix", "chunk", "expected_error_prefixes"),
    [
        (b"HTTP/1.1 200 OK\r\nName: ", b"a", REPLY_TIMEOUT_MESSAGE),
        (b"", EARLY_HINTS, REPLY_TIMEOUT_MESSAGE),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"a", ("the reply had not ended", REPLY_TIMEOUT_MESSAGE)),
    ],
    ids=["header", "interim", "body"],
)
def test_http_clients_time_out_on_endless_response(prefix, chunk, expected_error_prefixes):
    exchange = fetch_with_client(generate_slow_chunks(prefix, chunk), timeout=SHORT_TIMEOUT_SECONDS)
    assert exchange.error.startswith(expected_error_prefixes)
    with pytest.raises(requests.RequestException, match="timed out"):
        fetch_with_session(generate_slow_chunks(prefix, chunk), timeout=SHORT_TIMEOUT_SECONDS)
