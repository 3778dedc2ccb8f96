"""`--record` against a loopback server that speaks Ollama's protocol."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.evaluation import add_embedder
from verify.evaluation.embeddings import EmbeddingProxy, EmbeddingUnavailableError
from verify.services.embedder import MockEmbeddingServer
from verify.services.interface import ServiceRequest


class Handler(BaseHTTPRequestHandler):
    def send_reply(self):
        self.server.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = MockEmbeddingServer(self.server.vectors.__getitem__)(ServiceRequest(self.command, self.path, body))
        self.send_response(reply.status)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = send_reply

    def log_message(self, *_):
        pass


@pytest.fixture
def server(repo):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.vectors = {text: [0.6, 0.8] for text in ("", "first", "second")}
        server.contract = add_embedder(repo, f"http://127.0.0.1:{server.server_port}").contract
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def build_post(path, **fields):
    return ServiceRequest("POST", path, json.dumps({"model": "m"} | fields).encode())


def send_requests(server, requests, record=True):
    with EmbeddingProxy(server.contract, record) as embedding_proxy:
        return [embedding_proxy.handle_request(request) for request in requests]


def test_embedding_proxy_records_and_replays_metadata_and_preload_requests(server):
    requests = [
        *(ServiceRequest("GET", path, b"") for path in ("/api/ps", "/api/tags", "/models", "/v1/models/team/m:latest")),
        ServiceRequest("HEAD", "/", b""),
        *map(build_post, ("/api/show", "/api/embed", "/api/embeddings")),
    ]
    replies = send_requests(server, requests)
    assert send_requests(server, requests, record=False) == replies
    assert server.paths == [request.target for request in requests]


def test_embedding_proxy_does_not_relay_model_management_requests(server):
    (reply,) = send_requests(server, [build_post("/api/generate", keep_alive=0)])
    assert reply.status == 200
    for request in (build_post("/api/generate", prompt="x"), ServiceRequest("GET", "/v1/models/../../other", b"")):
        with pytest.raises(EmbeddingUnavailableError, match="not relayed"):
            send_requests(server, [request])
    assert not server.paths


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_embedding_proxy_compares_every_vector_with_tolerance(server, encoding):
    embedding_request = build_post("/v1/embeddings", input=["first", "second"], encoding_format=encoding)
    requests = [build_post("/api/show"), build_post("/api/embed"), embedding_request]
    replies = send_requests(server, requests)
    server.vectors["second"] = [0.601, 0.799]
    assert send_requests(server, requests) == replies
    server.vectors["second"] = [0.8, 0.6]
    with pytest.raises(EmbeddingUnavailableError, match="not those recorded"):
        send_requests(server, requests)
