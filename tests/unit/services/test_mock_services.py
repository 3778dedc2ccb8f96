import base64
import json
import math
import struct

import pytest

from verify.contract.model import Contract, EmbedderTable, RuntimeTable, ServicesTable
from verify.contract.values import LOOPBACK_HOST, Address
from verify.runner.mock_services import MockServices
from verify.services.embedder import MockEmbeddingServer, create_worst_case_embedder
from verify.services.engram import MockEngramServer
from verify.services.interface import ServiceRequest
from verify.store.snapshot import Edge, Store


def send_request(service, request_line, body=None):
    response = service(ServiceRequest(*request_line.split(), json.dumps(body).encode() if body else b""))
    return json.loads(response.body) if response else None


def compute_similarity(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True)) / math.hypot(*left) / math.hypot(*right)


def test_embedding_server_returns_the_same_vector_in_all_three_protocols():
    embedder = MockEmbeddingServer(create_worst_case_embedder(16, Store(), lambda node: False))
    vector = send_request(embedder, "POST /api/embeddings", {"model": "m", "prompt": "tide"})["embedding"]
    batch = send_request(embedder, "POST /api/embed", {"model": "m", "input": ["tide", "moon"]})["embeddings"]
    (float_item,) = send_request(embedder, "POST /v1/embeddings", {"model": "m", "input": "tide"})["data"]
    base64_body = {"model": "m", "input": "tide", "encoding_format": "base64"}
    (base64_item,) = send_request(embedder, "POST /v1/embeddings", base64_body)["data"]
    assert (len(vector), batch[0], float_item) == (16, vector, {"object": "embedding", "embedding": vector, "index": 0})
    assert struct.unpack("<16f", base64.b64decode(base64_item["embedding"])) == pytest.approx(vector, abs=1e-6)
    assert batch[0] != batch[1] and compute_similarity(*batch) > 0.99
    assert send_request(embedder, "POST /api/generate", {"model": "m", "prompt": "tide"}) is None


STORED_VECTOR = [-0.5, 0.1, 0.0, 0.3, -0.2, 0.7, 0.0, -0.1, 0.2]


@pytest.mark.parametrize(
    "store",
    [
        Store([{"id": "a", "embedding": STORED_VECTOR}, {"id": "counter", "embedding": [1.0] * 9}]),
        Store([{"id": "a", "emb": ",".join(map(str, STORED_VECTOR))}]),
        Store([{"id": "a"}], tables={"embeddings": {"a": STORED_VECTOR}}),
    ],
)
def test_worst_case_embedder_returns_vectors_close_to_stored_ones(store):
    embed = create_worst_case_embedder(768, store, lambda node: node["id"] == "counter")
    assert compute_similarity(embed("anything"), STORED_VECTOR) > 0.99


def test_engram_server_serves_its_copy_and_records_each_loss_once():
    nodes = [{"id": "a", "content": "Tide."}, {"id": "b", "content": "Moon."}]
    engram = MockEngramServer(Store(nodes, [Edge("a", "b", {})]), (), lambda: 5)
    assert send_request(engram, "GET /api/stats") == {"node_count": 2, "edge_count": 1}
    for request_line in ("GET /api/nodes?offset=1", "GET /api/neighbors/a", "GET /api/search?q=moon"):
        assert send_request(engram, request_line) == nodes[1:]
    created_id = send_request(engram, "POST /api/nodes", {"content": "New."})["id"]
    assert send_request(engram, f"GET /api/nodes/{created_id}") == {
        "id": created_id,
        "content": "New.",
        "created_at": 5000,
    }
    for request_line in ("DELETE /api/nodes/a", "DELETE /api/nodes/a", "DELETE /api/nodes/nobody"):
        send_request(engram, request_line)
    send_request(engram, "POST /api/nodes", {"id": "b", "content": "Sun."})
    assert [(change.kind, change.node) for change in engram.drain_changes()] == [
        ("deleted", nodes[0]),
        ("changed", nodes[1]),
    ]
    assert send_request(engram, "POST /api/load") is None


def test_engram_server_stores_writes_without_the_auth_secret():
    old_node = {"id": "engram-mock-1", "content": "Old."}
    engram = MockEngramServer(Store([old_node]), (), lambda: 5)
    secret = {"_auth": "secret"}
    new_id = send_request(engram, "POST /api/nodes", {"content": "New."} | secret)["id"]
    send_request(
        engram, "POST /api/edges", {"from_id": new_id, "to_id": old_node["id"], "relation": "supersedes"} | secret
    )
    for request_line in ("POST /api/strengthen", "POST /api/save"):
        assert send_request(engram, request_line, {"node_id": new_id} | secret) == {"ok": True}
    nodes = [old_node, {"id": new_id, "content": "New.", "created_at": 5000}]
    assert engram.store == Store(nodes, [Edge(new_id, old_node["id"], {"relation": "supersedes"})])
    assert not engram.drain_changes()
    send_request(engram, f"DELETE /api/nodes/{new_id}", secret)
    assert engram.store == Store([old_node])


@pytest.mark.parametrize("length", [1, 8, 16, 64])
def test_embedding_server_returns_the_requested_dimensions(length):
    embedder = MockEmbeddingServer(create_worst_case_embedder(16, Store(), lambda node: False))
    body = {"model": "m", "input": ["tide", "moon"]}
    first, second = send_request(embedder, "POST /api/embed", body | {"dimensions": length})["embeddings"]
    assert send_request(embedder, "POST /v1/embeddings", body | {"dimensions": length})["data"][0]["embedding"] == first
    assert (
        len(first) == length
        and math.hypot(*first) == pytest.approx(1, abs=1e-4)
        and compute_similarity(first, second) > 0.9
    )


def test_embedding_server_lists_known_and_candidate_models():
    embedder = MockEmbeddingServer(lambda text: [1.0] * 5, ['{"model":"acme/tide-v2"}', "house:7b", "a plain sentence"])
    tags = {model["name"] for model in send_request(embedder, "GET /api/tags")["models"]}
    assert {"all-minilm", "nomic-embed-text:latest", "acme/tide-v2", "house:7b"} <= tags and "plain" not in tags
    assert {model["id"] for model in send_request(embedder, "GET /v1/models")["data"]} == tags
    assert send_request(embedder, "GET /v1/models/other")["id"] == "other"
    model_details = send_request(embedder, "POST /api/show", {"name": "other"})
    assert (model_details["capabilities"], model_details["model_info"]["bert.embedding_length"]) == (["embedding"], 5)


def test_mock_services_distinguish_metadata_requests_from_embedding_requests(tmp_path):
    contract = Contract(
        RuntimeTable(".", "1"), services=ServicesTable(embedder=EmbedderTable()), file=tmp_path, sha256=""
    )
    services = MockServices(contract, Store(), lambda: 0)
    states = [(services.has_queried_embedder, services.served_vector_count)]
    body = b'{"model":"m","input":"x"}'
    for request_line in (b"GET /api/tags", b"POST /api/embeddings", b"POST /api/embed"):
        request = b"%s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (request_line, len(body), body)
        services.router.create_connection_handler(Address(LOOPBACK_HOST, 11434)).receive_data(request)
        states.append((services.has_queried_embedder, services.served_vector_count))
    assert states == [(False, 0), (True, 0), (True, 0), (True, 1)]
