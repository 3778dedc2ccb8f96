import json

import pytest

from support.evaluation import (
    SAMPLE_QUERIES,
    add_embedder,
    index_answers_by_id,
    make_embedding_response,
    measure_recall,
    serve_embeddings,
    write_gold_set,
)
from verify.base.errors import InputError
from verify.evaluation.embeddings import EmbeddingProxy, EmbeddingUnavailableError
from verify.evaluation.recall_run import render_trec
from verify.services.interface import ServiceRequest


def build_embedding_request(text):
    return ServiceRequest("POST", "/api/embeddings", json.dumps({"prompt": text}).encode())


def test_recall_replay_matches_recording_without_server(repo):
    counter_query = {"id": "counter", "query": "soul:boot_count", "relevant": []}
    with serve_embeddings() as (url, requested_paths):
        add_embedder(write_gold_set(repo, [*SAMPLE_QUERIES, counter_query]), url)
        with pytest.raises(InputError, match="--record"):
            measure_recall(repo)
        assert not requested_paths
        recorded = measure_recall(repo, record=True)
        relayed_count = len(requested_paths)
        replayed = measure_recall(repo)
        assert len(requested_paths) == relayed_count
        assert set(requested_paths) == {"/api/embeddings", "/api/embed"}
        assert recorded.is_complete
        assert (replayed.embedder_models, replayed.recording_sha256) == (("all-minilm",), recorded.recording_sha256)
        assert render_trec(replayed.queries) == render_trec(recorded.queries)
        assert index_answers_by_id(replayed)["counter"].returned[0] == "made-in-run-1"
    recording = (repo.root / "embeddings.json").read_text()
    assert (json.loads(recording)["format"], "Jupiter" in recording) == (1, False)

    run = measure_recall(
        write_gold_set(repo, [SAMPLE_QUERIES[0], SAMPLE_QUERIES[1] | {"query": "never recorded"}, SAMPLE_QUERIES[2]])
    )
    first, *rest = run.queries
    assert first.returned == index_answers_by_id(recorded)["moons"].returned
    assert all("--record" in answer.error for answer in rest)
    assert not run.is_complete


def test_embedding_proxy_ignores_http_proxy_and_redirects(repo, monkeypatch):
    with serve_embeddings() as (other_url, other_server_paths):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other_url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with serve_embeddings(lambda text: (307, {"Location": f"{other_url}/api/embeddings"}, "")) as (
            url,
            requested_paths,
        ):
            embedding_proxy = EmbeddingProxy(add_embedder(repo, url).contract, record=True)
            for method, target in (("POST", "/api/pull"), ("DELETE", "/api/embed"), ("POST", f"{other_url}/embed")):
                with pytest.raises(EmbeddingUnavailableError, match="not relayed"):
                    embedding_proxy.handle_request(ServiceRequest(method, target, b"{}"))
            with pytest.raises(EmbeddingUnavailableError, match="status 307"):
                embedding_proxy.handle_request(build_embedding_request("a"))
    assert (requested_paths, other_server_paths) == (["/api/embeddings"], [])


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        ((500, {}, "{}"), "status 500"),
        ((200, {}, '{"error":"no such model"}'), "without a vector"),
        ((200, {}, '{"embedding":[]}'), "without a vector"),
        ((200, {"Content-Length": 99}, '{"embedding":[1,2]'), "no complete reply"),
    ],
)
def test_embedding_proxy_does_not_record_failed_reply(repo, reply, expected_message):
    with (
        serve_embeddings(lambda text: reply) as (url, _),
        EmbeddingProxy(add_embedder(repo, url).contract, record=True) as embedding_proxy,
        pytest.raises(EmbeddingUnavailableError, match=expected_message),
    ):
        embedding_proxy.handle_request(build_embedding_request("a"))
    assert not (repo.root / "embeddings.json").exists()


def test_embedding_proxy_extends_recording_but_rejects_different_model(repo):
    salt = [b""]
    with serve_embeddings(lambda text: make_embedding_response(text, salt[0])) as (url, _):
        contract = add_embedder(repo, url).contract
        file = repo.root / "embeddings.json"
        for texts in (["one"], ["one", "two"]):
            with EmbeddingProxy(contract, record=True) as embedding_proxy:
                assert all(
                    embedding_proxy.handle_request(build_embedding_request(text)).status == 200 for text in texts
                )
        before = file.read_text()
        salt[0] = b"another model"
        with EmbeddingProxy(contract, record=True) as embedding_proxy:
            embedding_proxy.handle_request(build_embedding_request("three"))
            with pytest.raises(EmbeddingUnavailableError, match="not those recorded"):
                embedding_proxy.handle_request(build_embedding_request("one"))
    assert file.read_text() == before
    assert len(json.loads(before)["replies"]) == 2


@pytest.mark.parametrize("url", ["localhost:1", "ftp://localhost", "http://me:pw@localhost", "http://localhost:99999"])
def test_load_contract_rejects_invalid_embedder_url(repo, url):
    with pytest.raises(InputError, match=r"recall\.embedder"):
        add_embedder(repo, url).contract  # noqa: B018
