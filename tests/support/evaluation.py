"""Souls, gold sets and an embedding server for the measurements' tests."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from zlib import crc32

from support.soul_repo import CONTRACT_PATH, SOUL_PATH
from verify.evaluation.recall import run_recall
from verify.gate.options import GateOptions

GOLD_PATH = "gold.jsonl"
SAMPLE_QUERIES = [
    {"id": "moons", "query": "moons of Jupiter", "relevant": ["astronomy-jupiter"]},
    {"id": "barrel", "query": "rain barrel", "relevant": ["garden-barrel"], "forbidden": ["private-key"]},
    {"id": "noise", "query": "xqzvt blorfle", "relevant": []},
]


def write_gold_set(repo, queries=SAMPLE_QUERIES):
    (repo.root / GOLD_PATH).write_text("".join(json.dumps(query) + "\n" for query in queries))
    return repo


def add_recall_settings(repo, lines):
    return repo.replace_text(CONTRACT_PATH, "[recall]", f"[recall]\n{lines}")


def insert_before_recall(repo, statements):
    """Run C statements at the start of each recall, where `query` is the query."""
    function_header = "el_val_t route_recall(el_val_t query) {"
    return repo.replace_text(SOUL_PATH, function_header, f"{function_header}\n{statements}")


def measure_recall(repo, record=False):
    return run_recall(repo.contract, GateOptions(), record)


def index_answers_by_id(run):
    return {answer.id: answer for answer in run.queries}


def make_embedding_response(text, salt=b""):
    vector = [0.0] * 32
    for word in text.lower().split():
        vector[crc32(salt + word.encode()) % 32] += 1
    return 200, {}, json.dumps({"embedding": vector})


@contextmanager
def serve_embeddings(build_response=make_embedding_response):
    """Yield the server's URL and the requested paths. `build_response` returns a text's status, headers and body."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requested_paths.append(self.path)
            request_fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "input" in request_fields:
                vectors = [json.loads(build_response(text)[2])["embedding"] for text in request_fields["input"]]
                status = 200
                headers = {}
                body = json.dumps({"embeddings": vectors})
            else:
                status, headers, body = build_response(request_fields["prompt"])
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()
            thread.join()


def add_embedder(repo, url):
    return repo.append_text(CONTRACT_PATH, f'[recall.embedder]\nurl = "{url}"\nenv = {{ EMBED_URL = "{{embedder}}" }}')
