import json

import pytest
from msgspec.structs import replace
lazy from scipy.stats import binomtest

from support.evaluation import GOLD_PATH, insert_before_recall, measure_recall, write_gold_set
from support.soul_repo import CONTRACT_PATH, SoulRepo
from verify.base.errors import InputError
from verify.evaluation import statistics
from verify.evaluation.compare import compare_recall_files, compare_recall_runs
from verify.evaluation.recall_run import render_recall_run

# Each answerable query starts with its number, and a build answers those up to ANSWERED.
LIMITED_RECALL_C = """
  if (atoi(EL_CSTR(query)) > ANSWERED) return EL_STR("[]");
#ifdef LEAKY
  if (atoi(EL_CSTR(query)) == 1)
    return json_array_push(engram_recall_json(query, 3), EL_STR("{\\"id\\":\\"private-key\\"}"));
#endif
"""


@pytest.fixture(scope="module")
def measured_builds(tmp_path_factory):
    """The repository, and real runs of four builds, each also saved as NAME.json."""
    repo = SoulRepo(tmp_path_factory.mktemp("compare") / "repo")
    knowledge_nodes = [node for node in repo.read_snapshot_nodes() if node["node_type"] == "Knowledge"][:65]
    gold = [
        {
            "id": f"q{number:02}",
            "query": f"{number} {node['content']}",
            "relevant": [node["id"]],
            "forbidden": ["private-key"],
        }
        for number, node in enumerate(knowledge_nodes, 1)
    ]
    nonsense = [json.loads(line) for line in (repo.root / GOLD_PATH).read_text().splitlines()[65:]]
    insert_before_recall(
        write_gold_set(repo, gold + nonsense).add_declarations("#include <stdlib.h>"), LIMITED_RECALL_C
    )
    contract = (repo.root / CONTRACT_PATH).read_text()
    runs = {}
    for name, flags in {
        "35": '"-DANSWERED=35"',
        "38": '"-DANSWERED=38"',
        "41": '"-DANSWERED=41"',
        "leaky": '"-DANSWERED=41", "-DLEAKY"',
    }.items():
        (repo.root / CONTRACT_PATH).write_text(contract.replace('"-O0"', f'"-O0", {flags}'))
        runs[name] = measure_recall(repo)
        (repo.root / f"{name}.json").write_text(render_recall_run(runs[name]))
    return repo, runs


def test_compare_command_reports_three_wins_as_not_shown(measured_builds):
    repo, _ = measured_builds
    process = repo.run_cli("compare", "35.json", "38.json", "--report", "json=c.json", "--report", "markdown=c.md")
    assert process.returncode == 0
    for text in ("+3/-0", "p = 0.2500", "53.8% to 58.5%", "10/10", "NOT-SHOWN", "floor of 6"):
        assert text in process.stdout
    report = json.loads((repo.root / "c.json").read_text())
    assert (report["wins"], report["losses"]) == (["q36", "q37", "q38"], [])
    assert (report["format"], report["p_value"], report["verdict"], report["floor"]) == (1, 0.25, "not-shown", 6)
    assert report["change"]["low"] == 0 < report["change"]["value"] == pytest.approx(3 / 65)
    assert report["latency_ratio"] > 0
    assert "53.8% to 58.5%" in (repo.root / "c.md").read_text()


def test_compare_recall_runs_finds_six_wins_or_losses_significant(measured_builds):
    _, runs = measured_builds
    better = compare_recall_runs(runs["35"], runs["41"])
    worse = compare_recall_runs(runs["41"], runs["35"])
    assert (better.verdict, len(better.wins), better.p_value, better.exit_code) == ("improved", 6, 1 / 32, 0)
    assert (worse.verdict, len(worse.losses), worse.exit_code) == ("regressed", 6, 1)
    assert better == compare_recall_runs(runs["35"], runs["41"])


def test_compare_command_reports_gain_with_new_leak_as_tradeoff(measured_builds):
    repo, runs = measured_builds
    process = repo.run_cli("compare", "35.json", "leaky.json", "--report", "json=-")
    report = json.loads(process.stdout)
    assert (process.returncode, report["verdict"], len(report["wins"])) == (1, "tradeoff", 6)
    assert report["guards"]["leaks"]["added"] == ["q01: private-key"]
    assert "TRADE-OFF" in process.stderr
    assert compare_recall_runs(runs["38"], runs["leaky"]).verdict == "tradeoff"
    assert compare_recall_runs(runs["41"], runs["leaky"]).verdict == "regressed"


def replace_query_result(run, index, **fields):
    queries = list(run.queries)
    queries[index] = replace(queries[index], **fields)
    return replace(run, queries=tuple(queries), problems=("failed",) if "error" in fields else ())


def test_compare_recall_runs_does_not_offset_new_guard_failure_with_fixed_one(measured_builds):
    _, runs = measured_builds
    result = compare_recall_runs(
        replace_query_result(runs["35"], 70, returned=("x",)), replace_query_result(runs["41"], 71, returned=("x",))
    )
    assert (result.verdict, result.guards["nonsense"].added) == ("tradeoff", ("q72",))


def test_compare_recall_runs_never_counts_error_as_win(measured_builds):
    _, runs = measured_builds
    error_fields = {"error": "no reply", "miss": "error", "returned": None}
    result = compare_recall_runs(replace_query_result(runs["35"], 0, **error_fields), runs["41"])
    assert (result.unpaired, len(result.wins), result.verdict, result.exit_code) == (("q01",), 6, "not-shown", 3)
    assert compare_recall_runs(runs["35"], replace_query_result(runs["35"], 70, **error_fields)).verdict == "regressed"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [({"gold_sha256": "0"}, "gold sets"), ({"store_sha256": "0"}, "stores"), ({"k": 3}, "of k")],
)
def test_compare_recall_files_rejects_runs_with_different_inputs(measured_builds, tmp_path, fields, expected_message):
    repo, runs = measured_builds
    (tmp_path / "other.json").write_text(render_recall_run(replace(runs["38"], **fields)))
    with pytest.raises(InputError, match=expected_message):
        compare_recall_files(repo.root / "35.json", tmp_path / "other.json")


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda text: text.replace('"hits": 38', '"hits": 39'), "seal"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "its format is 2"),
        (lambda text: text[:200], "not a recall run"),
        (lambda text: "[]", "not a recall run"),
    ],
)
def test_compare_recall_files_rejects_corrupt_file(measured_builds, tmp_path, edit, expected_message):
    repo, _ = measured_builds
    (tmp_path / "bad.json").write_text(edit((repo.root / "38.json").read_text()))
    with pytest.raises(InputError, match=f"bad.json: .*{expected_message}"):
        compare_recall_files(repo.root / "35.json", tmp_path / "bad.json")


def test_compare_recall_files_accepts_bom_and_crlf(measured_builds, tmp_path):
    repo, _ = measured_builds
    (tmp_path / "crlf.json").write_text((repo.root / "41.json").read_text(), "utf-8-sig", newline="\r\n")
    assert compare_recall_files(repo.root / "35.json", tmp_path / "crlf.json").verdict == "improved"


def test_compute_required_wins_increases_with_losses_and_correction():
    assert [statistics.compute_required_wins(losses, 0.05) for losses in range(3)] == [6, 8, 10]
    assert statistics.compute_required_wins(0, 0.05 / 4) == 8
    assert statistics.compute_p_value(7, 1) == pytest.approx(2 * (1 + 8) / 256)


def test_estimate_mean_score_matches_wilson_interval():
    for hits in (0, 35, 65):
        estimate = statistics.estimate_mean_score([1] * hits + [0] * (65 - hits))
        assert (estimate.low, estimate.high) == pytest.approx(
            binomtest(hits, 65).proportion_ci(method="wilson"), abs=1e-12
        )
