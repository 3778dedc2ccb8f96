"""The mock services accept and reject the same requests as the real servers."""

import json

import pytest

from verify.contract.model import Stub
from verify.contract.values import LOOPBACK_HOST, Address
from verify.services.embedder import MockEmbeddingServer
from verify.services.engram import MockEngramServer
from verify.services.interface import ServiceRequest
from verify.services.router import ServiceRouter, create_stub_handler
from verify.store.snapshot import Store

ADDRESS = Address(LOOPBACK_HOST, 8080)
VECTOR = [0.6, 0.8]
OPENAI_MODEL = "text-embedding-3-small"
NODE = {"id": "é", "content": "Un café."}


def post_to_embedder(path, body):
    """Return the status, the parsed response and the number of vectors returned."""
    embedder = MockEmbeddingServer(lambda text: VECTOR)
    response = embedder(ServiceRequest("POST", path, body if isinstance(body, bytes) else json.dumps(body).encode()))
    return response.status, json.loads(response.body), embedder.served_vector_count


def send_bytes(service, chunks, outage=None):
    """Return the head and the body of the response of `service` to the request in `chunks`."""
    router = ServiceRouter()
    router.add_service(ADDRESS, service)
    router.set_outage(ADDRESS, outage)
    handler = router.create_connection_handler(ADDRESS)
    head, _, body = b"".join(map(handler.receive_data, chunks)).partition(b"\r\n\r\n")
    assert not router.unanswered_requests
    return head, body


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/api/embeddings", b"", 400),
        ("/api/embeddings?model=m&prompt=x", b"", 400),
        ("/api/embeddings", b'{"model":"m","prompt":"x', 400),
        ("/api/embeddings", b'{"model":"m","prompt":"a\nb"}', 400),
        ("/api/embeddings", b'{"model":"m","prompt":"x","other":NaN}', 400),
        ("/api/embeddings", [], 400),
        ("/api/embeddings", {"prompt": "x"}, 400),
        ("/api/embeddings", {"name": "m", "prompt": "x"}, 400),
        ("/api/embeddings", {"model": 1, "prompt": "x"}, 400),
        ("/api/embeddings", {"model": "m", "prompt": ["x"]}, 400),
        ("/api/embed", {"model": "", "input": "x"}, 404),
        ("/api/embed", {"model": "m", "input": 0}, 400),
        ("/api/embed", {"model": "m", "input": ["x", None]}, 400),
        ("/api/embed", {"model": "m", "input": "x", "dimensions": "2"}, 400),
        ("/v1/embeddings", {"input": "x"}, 404),
        ("/v1/embeddings", {"model": "m", "prompt": "x"}, 400),
        ("/v1/embeddings", {"model": "m", "input": []}, 400),
        ("/v1/embeddings", {"model": "m", "input": [1, 2]}, 400),
        ("/v1/embeddings", {"model": "m", "input": "x", "encoding_format": "hex"}, 400),
        ("/v1/embeddings", {"model": OPENAI_MODEL, "input": ""}, 400),
        ("/v1/embeddings", {"model": OPENAI_MODEL, "input": "x", "dimensions": 0}, 400),
        ("/api/show", {}, 400),
        ("/api/pull", {}, 400),
        ("/api/generate", {}, 404),
        ("/api/generate", {"model": "all-minilm:latest"}, 400),
        ("/api/chat", {}, 400),
    ],
)
def test_embedding_server_rejects_an_invalid_request(path, body, status):
    actual_status, response, vector_count = post_to_embedder(path, body)
    assert (actual_status, vector_count) == (status, 0)
    assert isinstance(response["error"], dict if path.startswith("/v1/") else str)


@pytest.mark.parametrize(
    ("path", "fields", "key", "expected"),
    [
        ("/api/embeddings", {}, "embedding", []),
        ("/api/embeddings", {"prompt": ""}, "embedding", []),
        ("/api/embeddings", {"prompt": None, "input": "x"}, "embedding", []),
        ("/api/embed", {"prompt": "x"}, "embeddings", []),
        ("/api/embed", {"input": ""}, "embeddings", []),
        ("/api/embed", {"input": [], "keep_alive": -1}, "embeddings", []),
        ("/api/generate", {}, "done_reason", "load"),
        ("/api/generate", {"keep_alive": 0}, "done_reason", "unload"),
        ("/api/chat", {"messages": [], "keep_alive": "5m"}, "done_reason", "load"),
        ("/api/chat", {"keep_alive": "0s"}, "done_reason", "unload"),
    ],
)
def test_embedding_server_returns_no_vector_for_a_request_without_text(path, fields, key, expected):
    status, response, vector_count = post_to_embedder(path, {"model": "m"} | fields)
    assert (status, response[key], vector_count) == (200, expected, 0)


@pytest.mark.parametrize(
    ("path", "body", "expected_count"),
    [
        ("/api/embeddings", b' {"Model":"m","PROMPT":"\xff\\ud800"}\x00', 1),
        ("/api/embed", {"model": "m", "input": ["", "x"]}, 2),
        ("/v1/embeddings", {"model": "m", "input": ""}, 1),
        ("/v1/embeddings", {"model": OPENAI_MODEL, "input": [1, 2, 3]}, 1),
        ("/v1/embeddings", {"model": OPENAI_MODEL, "input": [[1], [2]]}, 2),
    ],
)
def test_embedding_server_accepts_an_unusual_valid_request(path, body, expected_count):
    status, _, vector_count = post_to_embedder(path, body)
    assert (status, vector_count) == (200, expected_count)


def test_embedding_server_ignores_dimensions_on_the_legacy_route():
    assert post_to_embedder("/api/embeddings", {"model": "m", "prompt": "x", "dimensions": 1})[1]["embedding"] == VECTOR


@pytest.mark.parametrize("body", [b'{"content":"a "quoted" word"}', b'{"content":"a', b"[]", b"content=a"])
@pytest.mark.parametrize(
    "route", ["POST nodes", "PUT nodes/é", "PATCH nodes/é", "POST edges", "POST search", "POST strengthen", "POST save"]
)
def test_engram_server_rejects_invalid_json(route, body):
    engram = MockEngramServer(Store([NODE]), (), lambda: 0)
    method, path = route.split()
    assert engram(ServiceRequest(method, f"/api/{path}", body)).status == 400
    assert engram.store == Store([NODE])


def test_engram_server_requires_a_body_only_for_writes():
    engram = MockEngramServer(Store([NODE]), (), lambda: 0)
    assert engram(ServiceRequest("POST", "/api/nodes", b"")).status == 400
    assert engram(ServiceRequest("POST", "/api/save", b"")).status == 200
    assert engram(ServiceRequest("DELETE", "/api/nodes/é", b"{")).status == 200
    assert [change.kind for change in engram.drain_changes()] == ["deleted"]


@pytest.mark.parametrize("chunk_size", [1, 1000])
@pytest.mark.parametrize(
    ("target", "body", "expected"),
    [("/api/search?q=café", "", [NODE]), ("/api/nodes/é", "", NODE), ("/api/search", '{"q":"café"}', [NODE])],
)
def test_router_passes_raw_utf8_to_the_service(target, body, expected, chunk_size):
    request = f"GET {target} HTTP/1.0\r\nContent-Length: {len(body.encode())}\r\n\r\n{body}".encode()
    chunks = [request[index : index + chunk_size] for index in range(0, len(request), chunk_size)]
    _, response_body = send_bytes(MockEngramServer(Store([NODE]), (), lambda: 0), chunks)
    assert json.loads(response_body) == expected


@pytest.mark.parametrize(("outage", "expected_body"), [(None, b"data: {}\n\n"), ("empty", b"")])
def test_stub_sends_its_headers(outage, expected_body):
    headers = {"content-type": "text/event-stream", "Retry-After": "1"}
    stub = Stub(ADDRESS.port, request="GET /events?q=é", body="data: {}\n\n", headers=headers)
    head, body = send_bytes(create_stub_handler(stub), ["GET /events?q=é HTTP/1.0\r\n\r\n".encode()], outage)
    assert {b"Content-Type: text/event-stream", b"Retry-After: 1"} <= set(head.splitlines())
    assert b"json" not in head
    assert body == expected_body


@pytest.mark.parametrize("headers", [{"A": "b\r\nC: d"}, {"A B": "c"}, {"content-length": "1"}])
def test_stub_rejects_an_invalid_header(headers):
    with pytest.raises(ValueError, match="`headers`"):
        Stub(ADDRESS.port, headers=headers)
