import json
import os
import re

import ir_measures
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.evaluation import (
    GOLD_PATH,
    SAMPLE_QUERIES,
    add_recall_settings,
    index_answers_by_id,
    insert_before_recall,
    measure_recall,
    write_gold_set,
)
from support.soul_repo import CONTRACT_PATH, SOUL_PATH, SoulRepo
from verify.base.errors import InputError
from verify.checks.reporting.gold_answers import add_lost_gold_answers
from verify.contract.gold import GoldQuery, compute_gold_digest, load_gold_set
from verify.contract.model import RecallTable, Route
from verify.datamodel.history import HttpExchange
from verify.evaluation.compare import compare_recall_runs
from verify.evaluation.ranking import RankingParseError, extract_ranked_ids
from verify.evaluation.recall_run import QueryResult, compute_recall_metrics, load_recall_run, render_trec, score_query


def assert_agrees_with_ir_measures(metrics, k, queries, trec):
    qrels = {query.id: dict.fromkeys(query.relevant, 1) for query in queries if query.relevant}
    measures = [ir_measures.Success @ k, ir_measures.RR, ir_measures.R @ k, ir_measures.P @ k]
    expected = ir_measures.calc_aggregate(measures, qrels, list(ir_measures.read_trec_run(trec + "\n")))
    actual = [metrics.hit_at_k, metrics.mrr, metrics.recall_at_k, metrics.precision_at_k]
    assert actual == pytest.approx([expected[measure] for measure in measures])


def test_recall_command_runs_without_scipy_and_matches_ir_measures(repo, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['scipy'] = sys.modules['numpy'] = None\n")
    env_without_scipy = os.environ | {"PYTHONPATH": str(tmp_path)}
    before = (repo.root / "snapshot.json").read_bytes()
    process = repo.run_cli("recall", "--report", "json=run.json", "--report", "trec=run.trec", env=env_without_scipy)
    stderr_without_progress = re.sub(r"(?m)^\[\d+ s\] .*\n", "", process.stderr)
    assert (process.returncode, stderr_without_progress) == (0, "")
    run = load_recall_run(repo.root / "run.json")
    assert (run.metrics.answerable, run.metrics.nonsense_empty, run.metrics.leaks) == (65, 10, 0)
    assert (run.deleted.by_rule, run.deleted.loss_identifiers) == (2, [])
    assert 0 < run.metrics.hits < 65
    assert_agrees_with_ir_measures(run.metrics, 5, load_gold_set(repo.contract), (repo.root / "run.trec").read_text())
    assert (repo.root / "snapshot.json").read_bytes() == before
    compare_process = repo.run_cli("compare", "run.json", "run.json", env=env_without_scipy)
    assert (compare_process.returncode, "pip install scipy" in compare_process.stderr) == (2, True)


NODE_IDS = st.sampled_from("abcdefgh")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sets(NODE_IDS, min_size=1), st.lists(NODE_IDS)), min_size=1, max_size=6), st.integers(1, 6)
)
def test_compute_recall_metrics_matches_ir_measures_for_any_ranking(cases, k):
    queries = []
    answers = []
    for number, (relevant, returned) in enumerate(cases):
        query = GoldQuery(f"q{number}", "text", tuple(relevant))
        queries.append(query)
        rank, miss = score_query(query, returned, k, "abcdefgh", ())
        answers.append(
            QueryResult(id=query.id, relevant=query.relevant, returned=tuple(returned), rank=rank, miss=miss)
        )
    assert_agrees_with_ir_measures(compute_recall_metrics(answers, k), k, queries, render_trec(answers))


def test_run_recall_reports_reason_for_each_miss(repo):
    cases_by_reason = {
        "never-in-store": ("moons of Jupiter", "no-such-node"),
        "deleted": ("honeybee waggle dance", "nature-waggle"),
        "ranked-too-low": ("moons of Jupiter", "cooking-poultry"),
        "empty-reply": ("xqzvt blorfle", "cooking-poultry"),
        "error": ("fail", "cooking-poultry"),
    }
    gold = [{"id": reason, "query": query, "relevant": [node]} for reason, (query, node) in cases_by_reason.items()]
    gold.insert(0, {"id": "asked-before", "query": "xqzvt", "relevant": ["nature-waggle"]})
    gold.append({"id": "nonsense", "query": "fail", "relevant": []})
    insert_before_recall(
        add_recall_settings(write_gold_set(repo, gold), 'unknown_ids = "score"'),
        r"""if (str_eq(query, EL_STR("fail"))) return EL_STR("{\"error\":\"busy\",\"results\":[]}");
        if (str_contains(query, EL_STR("Jupiter"))) engram_forget(EL_STR("nature-waggle"));""",
    )
    run = measure_recall(repo)
    reasons = {answer.id: answer.miss for answer in run.queries}
    assert reasons == {reason: reason for reason in cases_by_reason} | {
        "asked-before": "empty-reply",
        "nonsense": "error",
    }
    assert (run.metrics.errors, run.metrics.nonsense_empty, run.is_complete) == (2, 0, False)
    assert run.deleted.loss_identifiers == ["nature-waggle"]
    assert {"log", "tap", "memory"} <= set(run.deleted.from_snapshot[0].witnesses)


def test_deletion_at_boot_fails_guard_and_gate_names_lost_gold_answers(repo):
    healthy = measure_recall(write_gold_set(repo))
    repo.insert_at_boot('engram_forget(EL_STR("astronomy-jupiter")); engram_forget(EL_STR("nature-waggle"));')
    result = compare_recall_runs(healthy, measure_recall(repo))
    assert (result.verdict, result.losses) == ("regressed", ("moons",))
    assert set(result.guards["deletions"].added) == {"astronomy-jupiter", "nature-waggle"}

    checks = {check.id: check for check in repo.run_gate().checks}
    queries = load_gold_set(repo.contract)
    causes = tuple(finding for finding in checks["forgets"].findings if finding.code != "forget.gold_answers")
    forgets = type(checks["forgets"])("forgets", "block", "lost", (), causes)
    *kept, added = add_lost_gold_answers(forgets, queries).findings
    assert (tuple(kept), added.code, added.names) == (causes, "forget.gold_answers", ("astronomy-jupiter (moons)",))
    assert (added.message, added.names) in [(finding.message, finding.names) for finding in checks["forgets"].findings]
    assert "1 of 3 gold queries: moons" in added.message
    assert add_lost_gold_answers(forgets, queries[1:]) == forgets
    assert add_lost_gold_answers(checks["routes"], queries) == checks["routes"]


@pytest.mark.parametrize(
    ("inject_fault", "expected_message"),
    [
        (
            lambda repo: repo.replace_text(CONTRACT_PATH, "recall?query={query}", "rekall?query={query}"),
            "route is missing",
        ),
        (lambda repo: insert_before_recall(repo, r'return EL_STR("[{\"id\":\"astro");'), "JSON is broken"),
        (lambda repo: insert_before_recall(repo, r'return EL_STR("[\"try again later\"]");'), "names no node"),
        (lambda repo: insert_before_recall(repo, "__builtin_trap();"), "no HTTP reply"),
        (
            lambda repo: repo.replace_text(CONTRACT_PATH, "[boot.env]", '[boot.env]\nEMBED_URL = "http://127.0.0.1:9"'),
            "Nothing ans",
        ),
        (
            lambda repo: repo.replace_text(
                CONTRACT_PATH, "[boot.env]", '[services.embedder]\n[boot.env]\nEMBED_URL = "{embedder}"'
            ),
            "worst-case vectors cannot measure quality",
        ),
        (
            lambda repo: insert_before_recall(
                repo.append_text(CONTRACT_PATH, "[services.engram]"),
                'http_get(EL_STR("http://127.0.0.1:8742/api/search?q=a"));',
            ),
            "mock engram server",
        ),
    ],
    ids=["missing route", "cut off", "not ids", "crash", "no embedder", "worst-case embedder", "mock's ranking"],
)
def test_run_recall_does_not_score_error_as_empty_reply(repo, inject_fault, expected_message):
    run = measure_recall(inject_fault(write_gold_set(repo)))
    assert all(expected_message in answer.error for answer in run.queries)
    assert (run.metrics.nonsense_empty, run.metrics.misses, run.is_complete) == (0, {"error": 2}, False)


def test_run_recall_detects_missing_route_that_returns_empty_list(repo):
    anchor = "el_val_t path = url_path(target);"
    empty_list_fallback = (
        'if (!str_contains(path, EL_STR("health")) && !str_contains(path, EL_STR("recall"))) return EL_STR("[]");'
    )
    write_gold_set(repo).replace_text(SOUL_PATH, anchor, anchor + empty_list_fallback)
    assert measure_recall(repo).metrics.nonsense_empty == 1
    process = repo.replace_text(CONTRACT_PATH, "recall?query={query}", "rekall?query={query}").run_cli("recall")
    assert (process.returncode, "route is missing" in process.stdout, "0/1 empty" in process.stdout) == (3, True, True)


def test_run_recall_sends_query_unchanged_in_path_or_body(repo):
    text = 'a&b=c #d +e 100% {k} "é"'
    write_gold_set(repo, [{"id": "odd", "query": text, "relevant": ["garden-barrel"], "forbidden": ["private-key"]}])
    reply = {"found": [{"key": "garden-barrel", "near": [{"id": "private-key"}]}], "edges": []}
    literal = json.dumps(text, ensure_ascii=False)
    insert_before_recall(repo, f"if (str_eq(query, EL_STR({literal}))) return EL_STR({json.dumps(json.dumps(reply))});")
    post = 'if (str_eq(path, EL_STR("/ask"))) return route_recall(json_get(body, EL_STR("q")));'
    repo.replace_text(SOUL_PATH, "el_val_t path = url_path(target);", f"el_val_t path = url_path(target); {post}")
    add_recall_settings(repo, 'results = "found"\nid = "key"')
    in_path = index_answers_by_id(measure_recall(repo))["odd"]
    repo.replace_text(CONTRACT_PATH, '"GET /api/neuron/recall?query={query}"', '"POST /ask"\njson = { q = "{query}" }')
    for answer in (in_path, index_answers_by_id(measure_recall(repo))["odd"]):
        assert (answer.returned, answer.leaked) == (("garden-barrel",), ("private-key",))


def test_recall_command_rejects_unpinned_runtime_and_report_over_gold_set(repo):
    (repo.root / "soul-contract.lock").unlink()
    process = repo.run_cli("recall")
    assert (process.returncode, "nothing was measured" in process.stderr) == (1, True)
    assert repo.run_cli("recall", "--report", f"json={GOLD_PATH}").returncode == 2
    assert len(load_gold_set(repo.contract)) == 75


def extract_ids(reply, status=200):
    return extract_ranked_ids(HttpExchange(Route("GET /r"), status, b"", reply), RecallTable("GET /r"))


@pytest.mark.parametrize(
    "reply",
    [
        ["a", 7],
        [{"id": "a"}, {"id": 7}],
        {"ok": True, "error": None, "results": [{"node_id": "a"}, {"node_id": "7"}], "edges": []},
        {"data": {"hits": [{"node": {"id": "a"}, "score": 1}, {"node": {"id": "7"}}]}},
        {"recalled": ["a", "7"], "warnings": [], "count": 2},
    ],
)
def test_extract_ranked_ids_accepts_conventional_shapes(reply):
    assert extract_ids(reply) == ["a", "7"]
    with pytest.raises(RankingParseError, match="status is 302"):
        extract_ids(reply, 302)


@pytest.mark.parametrize(
    "reply",
    [
        None,
        {},
        "none",
        {"errors": []},
        {"results": None, "terms": []},
        {"results": [], "nodes": []},
        {"a": [], "b": []},
        {"results": [], "status": "error"},
        {"results": [], "success": False},
        {"data": {"results": [], "error": "no embedder"}},
        [{"content": "no id"}],
        [True],
        [{"error": "busy"}],
    ],
)
def test_extract_ranked_ids_rejects_other_shapes(reply):
    with pytest.raises(RankingParseError):
        extract_ids(reply)


@pytest.fixture(scope="module")
def unbuildable_repo(tmp_path_factory):
    """A soul that does not compile, so a gold set error can only have been raised before the build."""
    return SoulRepo(tmp_path_factory.mktemp("gold") / "repo").add_declarations("#error")


@pytest.mark.parametrize(
    ("gold", "expected_message"),
    [
        ([*SAMPLE_QUERIES, SAMPLE_QUERIES[0]], "ids are repeated: moons"),
        ([SAMPLE_QUERIES[0] | {"relevant": ["typo"]}], r"lacks 1 node id: typo \(moons\)"),
        ([SAMPLE_QUERIES[0] | {"forbidden": ["typo"]}], r"typo \(moons\)"),
        ([SAMPLE_QUERIES[0] | {"forbidden": SAMPLE_QUERIES[0]["relevant"]}], "more than once"),
        ([SAMPLE_QUERIES[0] | {"forbiden": []}], "line 1: .*did you mean `forbidden`"),
        ([SAMPLE_QUERIES[0], {"id": "a", "query": "b", "relevent": ["c"]}], "line 2: .*relevant"),
        ([SAMPLE_QUERIES[0] | {"relevant": {"astronomy-jupiter": 1}}], "line 1"),
        ([SAMPLE_QUERIES[0] | {"query": " "}], "empty"),
        ([SAMPLE_QUERIES[2]], "nothing to measure"),
        ([], "nothing to measure"),
    ],
)
def test_run_recall_rejects_invalid_gold_set_before_build(unbuildable_repo, gold, expected_message):
    with pytest.raises(InputError, match=f"gold.jsonl.*{expected_message}"):
        measure_recall(write_gold_set(unbuildable_repo, gold))


def test_load_gold_set_reads_qrels_bom_and_crlf_as_same_set(repo):
    queries = [{"id": 1, "query": "café\u2028crème", "relevant": ["a", "b"], "note": "mine"}, SAMPLE_QUERIES[2]]
    expected_digest = compute_gold_digest(load_gold_set(write_gold_set(repo, queries).contract))

    def write_windows_file(name, text):
        (repo.root / name).write_text(text, "utf-8-sig", newline="\r\n")

    write_windows_file(GOLD_PATH, "\n\n".join(json.dumps(query, ensure_ascii=False) for query in queries))
    assert compute_gold_digest(load_gold_set(repo.contract)) == expected_digest
    write_windows_file(GOLD_PATH, "1 0 a 1\n1 0 c 0\n1\t0\tb\t2\n")
    with pytest.raises(InputError, match=r"set \[recall\] topics"):
        load_gold_set(repo.contract)
    write_windows_file("my topics.tsv", "1\tcafé\u2028crème\nnoise\txqzvt blorfle\n")
    assert (
        compute_gold_digest(load_gold_set(add_recall_settings(repo, 'topics = "my topics.tsv"').contract))
        == expected_digest
    )
    write_windows_file(GOLD_PATH, "1 0 a 1\n2 0 a 1\n")
    with pytest.raises(InputError, match="no text for 2"):
        load_gold_set(repo.contract)
