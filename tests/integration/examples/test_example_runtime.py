"""The shipped example, compiled and boot_soul without the gate, so that neither can mask the other's defects."""

import json
import re
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests

from support.paths import REPOSITORY_ROOT
from verify.contract.load import load_contract
from verify.contract.lock import create_lock, load_lock

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/soul"
CONTRACT = load_contract(EXAMPLE_DIRECTORY / "soul-contract.toml")
RUNTIME_DIRECTORY = EXAMPLE_DIRECTORY / CONTRACT.runtime.path
CORPUS = json.loads((EXAMPLE_DIRECTORY / "snapshot.json").read_bytes())
GOLD_QUERIES = [json.loads(line) for line in (EXAMPLE_DIRECTORY / "gold.jsonl").read_bytes().splitlines()]
BOOT_DELETIONS = ["boot-count-41", "session-start-32"]
TIMEOUT_SECONDS = 60


def compile_soul(output_directory, *sources, runtime=RUNTIME_DIRECTORY, flags=()):
    command = ["cc", "-Wall", "-Wextra", "-Werror", "-rdynamic", *flags, f"-I{runtime}", *sources]
    subprocess.run([*command, "-o", output_directory / "soul", "-lpthread", "-lm"], check=True, timeout=TIMEOUT_SECONDS)
    return output_directory / "soul"


@pytest.fixture(scope="module")
def healthy_soul(tmp_path_factory):
    return compile_soul(
        tmp_path_factory.mktemp("healthy"), EXAMPLE_DIRECTORY / "dist/soul.c", RUNTIME_DIRECTORY / "el_runtime.c"
    )


@pytest.fixture(scope="module")
def patched_soul(tmp_path_factory):
    runtime = shutil.copytree(RUNTIME_DIRECTORY, tmp_path_factory.mktemp("patched") / "runtime")
    subprocess.run(
        ["git", "apply", EXAMPLE_DIRECTORY / "mass-deletion.patch"], cwd=runtime, check=True, timeout=TIMEOUT_SECONDS
    )
    return compile_soul(runtime.parent, EXAMPLE_DIRECTORY / "dist/soul.c", runtime / "el_runtime.c", runtime=runtime)


@pytest.fixture
def store(tmp_path):
    return Path(shutil.copyfile(EXAMPLE_DIRECTORY / "snapshot.json", tmp_path / "snapshot.json"))


@pytest.fixture
def services():
    """Yield the URL and the request log of a mock embedder, whose vectors count vowels, and a mock engram server."""
    request_log = []

    class Handler(BaseHTTPRequestHandler):
        def handle_json_request(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request_log.append((self.command, self.path, body))
            self.send_response(200)
            self.end_headers()
            texts = body.get("input", [body.get("prompt", "")])
            vectors = [[text.count(vowel) for vowel in "aeiou"] for text in texts]
            self.wfile.write(json.dumps({"embedding": vectors[0], "embeddings": vectors}).encode())

        do_POST = do_DELETE = handle_json_request

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", request_log
        server.shutdown()


def build_environment(store, **variables):
    return {
        "HOME": str(store.parent),
        "SOUL_ENGRAM_PATH": str(store),
        "SOUL_CGI_ID": "ntn-genesis",
        "EL_HTTP_HOST": "127.0.0.1",
        "NEURON_PORT": "0",
        "EG_DIAG": "1",
    } | variables


class SoulClient:
    def __init__(self, process, http):
        self.http = http
        self.log = ""
        for line in process.stdout:
            self.log += line
            if line.startswith("listening on port"):
                self.url = f"http://127.0.0.1:{line.split()[-1]}"
                return
        pytest.fail(f"the soul never listened:\n{self.log}")

    def send_request(self, method, path, body=None, **params):
        return self.http.request(method, self.url + path, json=body, params=params, timeout=TIMEOUT_SECONDS)

    def recall_ids(self, query):
        return [node["id"] for node in self.send_request("GET", "/api/neuron/recall", query=query).json()]

    def get_forgotten_ids(self):
        return re.findall(r'^EG_DIAG: FORGET "([^"]+)"', self.log, re.MULTILINE)


@contextmanager
def boot_soul(executable, store, **variables):
    with (
        subprocess.Popen(
            [executable], env=build_environment(store, **variables), stdout=subprocess.PIPE, text=True
        ) as process,
        requests.Session() as http,
    ):
        http.trust_env = False
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            soul = SoulClient(process, http)
            yield soul
        finally:
            process.terminate()
            remaining_output = process.stdout.read()
            watchdog.cancel()
    soul.log += remaining_output
    assert process.returncode == 0


def run_until_exit(executable, store):
    return subprocess.run(
        [executable], env=build_environment(store), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def read_store(store):
    return json.loads(store.read_bytes().decode(errors="surrogateescape"))


def find_lost_nodes(store):
    kept_ids = {node["id"] for node in read_store(store)["nodes"]}
    return [node for node in CORPUS["nodes"] if node["id"] not in kept_ids]


def test_example_lock_matches_runtime():
    assert load_lock(CONTRACT.lock_file) == create_lock(RUNTIME_DIRECTORY, CONTRACT.runtime.version)


def test_example_gold_set_refers_only_to_corpus_nodes():
    private_ids = {node["id"] for node in CORPUS["nodes"] if node["tags"] == "private"}
    public_ids = {node["id"] for node in CORPUS["nodes"]} - private_ids
    assert len({query["id"] for query in GOLD_QUERIES}) == len(GOLD_QUERIES) == 75
    assert sum(not query["relevant"] for query in GOLD_QUERIES) == 10
    assert all(
        set(query["relevant"]) <= public_ids and set(query.get("forbidden", ())) <= private_ids
        for query in GOLD_QUERIES
    )


def test_example_genesis_seeds_connected_identity_once(healthy_soul, tmp_path):
    store = tmp_path / "new directory/snapshot.json"
    for _ in range(2):
        with boot_soul(healthy_soul, store) as soul:
            root_id = soul.send_request("GET", "/api/self").json()["id"]
    core_ids = {node["id"] for node in read_store(store)["nodes"] if node["node_type"] in ("Identity", "Value")}
    assert len(core_ids) == 6
    assert {(edge["from_id"], edge["to_id"]) for edge in read_store(store)["edges"]} == {
        (root_id, node_id) for node_id in core_ids - {root_id}
    }


def test_example_boot_deletes_only_counter_and_oldest_event(healthy_soul, store):
    with boot_soul(healthy_soul, store) as soul:
        assert soul.send_request("GET", "/health").json()["boot"] == 42
        assert soul.send_request("GET", "/nowhere").status_code == 404
    assert soul.get_forgotten_ids() == sorted(node["id"] for node in find_lost_nodes(store)) == BOOT_DELETIONS
    assert read_store(store)["nodes"][:-2] == [node for node in CORPUS["nodes"] if node["id"] not in BOOT_DELETIONS]
    assert read_store(store)["edges"] == CORPUS["edges"]


@pytest.mark.parametrize("with_embedder", [False, True])
def test_example_patch_deletes_identity_and_values(patched_soul, store, services, with_embedder):
    changed_line_prefixes = re.findall(r"^[+-] ", (EXAMPLE_DIRECTORY / "mass-deletion.patch").read_text(), re.MULTILINE)
    assert changed_line_prefixes == ["- ", "+ "]
    url, request_log = services
    with boot_soul(patched_soul, store, EMBED_URL=url if with_embedder else "") as soul:
        pass
    assert bool(request_log) == with_embedder
    assert len(find_lost_nodes(store)) > 50
    assert {"Identity", "Value"} <= {node["node_type"] for node in find_lost_nodes(store)}
    assert {node["id"] for node in find_lost_nodes(store)} <= set(soul.get_forgotten_ids())


def test_example_soul_does_not_overwrite_unloadable_store(healthy_soul, store):
    for corrupt_content in (b"", store.read_bytes()[:5000], b"[]", b'{"nodes":{}}', b'{"nodes":[]}\0x', b"[" * 100_000):
        store.write_bytes(corrupt_content)
        result = run_until_exit(healthy_soul, store)
        assert (result.returncode, store.read_bytes()) == (1, corrupt_content)
        assert "did not load" in result.stderr


def test_example_soul_exits_when_store_is_in_use(healthy_soul, store):
    with boot_soul(healthy_soul, store):
        second_instance = run_until_exit(healthy_soul, store)
    assert second_instance.returncode == 1
    assert "in use by another instance" in second_instance.stderr


def test_example_soul_caches_vectors_and_replaces_counter_through_services(healthy_soul, store, services):
    url, request_log = services
    with boot_soul(healthy_soul, store, EMBED_URL=url, ENGRAM_URL=url) as soul:
        assert [call[:2] for call in request_log] == [("DELETE", "/api/nodes/boot-count-41"), ("POST", "/api/nodes")]
        soul.recall_ids("tides")
        request_log.clear()
        soul.recall_ids("comets")
        assert request_log == [("POST", "/api/embeddings", {"model": "all-minilm", "prompt": "comets"})]
        assert soul.send_request("POST", "/api/neuron/memory", {"content": "Nowhere to keep this."}).status_code == 405
    assert read_store(store) == CORPUS


@pytest.mark.parametrize(
    ("switch", "query", "node_id", "is_recalled_by_default"),
    [
        ("EG_SEMANTIC_LEG", "photosynthetic carbondioxide", "nature-photosynthesis", True),
        ("EG_ASSOCIATIVE_LEG", "puncture flats", "bicycle-rim-tape", True),
        ("SOUL_EXPOSURE_FILTER", "surprise party", "private-surprise", False),
    ],
)
def test_example_recall_changes_with_each_switch(healthy_soul, store, switch, query, node_id, is_recalled_by_default):
    for value, expect_recalled in (("", is_recalled_by_default), ("0", not is_recalled_by_default)):
        with boot_soul(healthy_soul, store, **{switch: value}) as soul:
            assert (node_id in soul.recall_ids(query)[:3]) == expect_recalled
            assert soul.recall_ids("xqzvt blorfle") == []


@pytest.mark.parametrize("write_back", ["0", "1"])
def test_example_write_back_changes_ranking_and_is_saved_at_shutdown(healthy_soul, store, write_back):
    similar_nodes = [{"id": "older", "content": "kiln glaze"}, {"id": "newer", "content": "kiln shelf"}]
    store.write_text(json.dumps({"nodes": similar_nodes}))
    with boot_soul(healthy_soul, store, SOUL_WRITE_BACK=write_back, EG_SEMANTIC_LEG="0") as soul:
        soul.recall_ids("glaze")
        assert soul.recall_ids("kiln")[0] == ("older" if write_back == "1" else "newer")
    assert read_store(store)["nodes"][0].get("activation_count") == (2 if write_back == "1" else None)


def test_example_soul_keeps_memory_that_quotes_deleted_key(healthy_soul, store):
    with boot_soul(healthy_soul, store) as soul:
        session = soul.send_request("POST", "/api/sessions", {"title": "Kiln"}).json()["id"]
        note = soul.send_request(
            "POST", "/api/neuron/memory", {"content": f"See session:{session} and record:kiln"}
        ).json()
        for value in ("cold", "hot"):
            assert soul.send_request("PUT", "/api/records/kiln", {"value": value}).ok
        assert [soul.send_request("DELETE", f"/api/sessions/{session}").status_code for _ in range(2)] == [200, 404]
        assert [node["content"] for node in read_store(store)["nodes"] if node["label"] == "record:kiln"] == ["hot"]
        assert note["id"] in {node["id"] for node in read_store(store)["nodes"]}


ROUND_TRIP_SOURCE = r"""
#include "el_runtime.h"
int main(void) {
    el_val_t path = env(EL_STR("SOUL_ENGRAM_PATH"));
    if (!engram_load(path)) return 2;
    engram_forget(EL_STR("unknown"));
    engram_forget(EL_STR("caf\xC3\xA9 \xF0\x9F\x8C\xB1"));
    engram_prune_telemetry(172800000);
    engram_remove_layer(1);
    engram_remove_layer(7);
    engram_recall_json(EL_STR("first copy"), 5);
    el_val_t saved = engram_save(path);
    el_arena_pop(0);
    return !saved;
}
"""


def test_example_runtime_preserves_irregular_nodes_and_logs_each_removal(store):
    kept_nodes = [
        {"id": "duplicate", "content": "first \udcff copy", "extra": {"deep": [1.5e-7, None, "a, ]} \\"]}},
        {"id": "duplicate", "content": 'second "copy"\n\0', "tags": ["x"], "salience": "junk"},
        {"id": "fresh", "node_type": "Telemetry", "created_at": int(time.time() * 1000)},
        {"id": "undated", "node_type": "Telemetry"},
        None,
    ]
    removed_nodes = [
        {"id": "café 🌱"},
        {"id": "old", "node_type": "Telemetry", "created_at": 1},
        {"id": "l", "layer_id": 7},
    ]
    edges = [{"from_id": "duplicate", "to_id": to_id, "note": "kept"} for to_id in ("fresh", "missing", "old")]
    text = json.dumps({"edges": edges, "layers": [1], "nodes": removed_nodes + kept_nodes}, indent="\t")
    store.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode().replace(b"\\udcff", b"\xff"))
    (store.parent / "main.c").write_text(ROUND_TRIP_SOURCE)
    sanitizers = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    executable = compile_soul(
        store.parent, store.parent / "main.c", RUNTIME_DIRECTORY / "el_runtime.c", flags=sanitizers
    )

    # The leak checker needs ptrace, which containers often deny.
    env = build_environment(store, EG_DIAG_ID="old", ASAN_OPTIONS="detect_leaks=0")
    log = subprocess.check_output([executable], env=env, encoding="utf-8", timeout=TIMEOUT_SECONDS)

    assert read_store(store) == {"layers": [1], "nodes": kept_nodes, "edges": edges[:2]}
    assert re.findall(r'FORGET "([^"]+)"', log) == [node["id"] for node in removed_nodes]
    assert re.findall(r'trace "old" (\w+)', log) == ["loaded", "removed"]
    assert re.findall(r"leg (\w+)", log) == ["lexical", "semantic", "associative"]
    assert "census nodes=8 edges=3 repeated_ids=1" in log
