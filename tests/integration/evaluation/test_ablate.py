import json
import re
import shutil
import sys

import pytest

from support.evaluation import add_embedder, insert_before_recall, serve_embeddings, write_gold_set
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SOUL_PATH, SoulRepo
from verify.base.errors import InputError
from verify.contract.load import load_contract
from verify.evaluation import harness
from verify.evaluation.ablate import merge_ablation_results, run_ablation_plan
from verify.evaluation.effect_analysis import classify_component_effect, compute_paired_difference
from verify.evaluation.measures import Measurement
from verify.evaluation.plan import load_plan
from verify.evaluation.rendering import render_ablation
from verify.evaluation.results import load_results, render_results
from verify.gate.options import GateOptions

BASELINE_TOML = '[[condition]]\nid = "A0"\n'
CONDITION_TOML = '[[condition]]\nid = "A1"\n'
NO_FILTER_ENV = 'env = { SOUL_EXPOSURE_FILTER = "0" }\n'


def write_plan(repo, text):
    (repo.root / "plan.toml").write_text(text)
    return load_plan(repo.root / "plan.toml")


def run_plan(repo, text, **options):
    return run_ablation_plan(repo.contract, write_plan(repo, text), GateOptions(), **options)


def read_all_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_ablate_command_runs_example_plan(repo):
    repo.replace_text("ablation.toml", "[1, 2, 3]", "[1, 2]")
    reports = [f"--report={name}=out.{name}" for name in ("json", "markdown", "html")]
    process = repo.run_cli("ablate", "ablation.toml", *reports)
    stderr_without_progress = re.sub(r"(?m)^\[\d+ s\] .*\n", "", process.stderr)
    assert (process.returncode, stderr_without_progress) == (0, "")
    results = load_results(repo.root / "out.json")
    rows = {row.condition: row for row in results.rows}
    assert (results.plan_sha256, results.floor) == (load_plan(repo.root / "ablation.toml").sha256, 8)
    assert (rows["A2"].reading, rows["A2"].change) == ("helps", "EG_ASSOCIATIVE_LEG=0")
    assert [row.standing for row in results.rows] == [*["release-safe"] * 4, "benchmark-only"]
    assert [name for name, row in rows.items() if "leaks" in row.failures] == ["A4"]
    assert {"store", "gold", "soul", "lock", "contract"} <= rows["A1"].origin.fixtures.keys()
    assert (repo.root / "out.html").read_text().count("<circle") == 4
    for text in (process.stdout, *((repo.root / f"out.{name}").read_text() for name in ("json", "markdown", "html"))):
        assert results.plan_sha256 in text
        assert "benchmark-only" in text
        assert "private-" not in text


def test_merge_ablation_results_equals_single_run(repo):
    text = "seeds = [4]\n" + BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV
    single_run_results = run_plan(write_gold_set(repo), text)
    plan = write_plan(repo, text)
    assert single_run_results.rows[1].standing_reason == "it leaks"
    result_files = [repo.root / "A0.json", repo.root / "A1.json"]
    for result_file in result_files:
        result_file.write_text(render_results(run_plan(repo, text, condition_ids=[result_file.stem])))
    assert (load_results(result_files[1]).not_run, load_results(result_files[1]).rows[0].reading) == (("A0",), None)
    assert json.loads(repo.run_cli("ablate", "plan.toml", "--list").stdout) == ["A0", "A1"]
    assert repo.run_cli(
        "ablate", "plan.toml", "--merge", *result_files[::-1], "--report", "json=-"
    ).stdout == render_results(single_run_results)

    with pytest.raises(InputError, match="none of the files to merge contains A1"):
        merge_ablation_results(plan, result_files[:1])
    with pytest.raises(InputError, match="more than one of the files to merge contains A0"):
        merge_ablation_results(plan, [*result_files, shutil.copy(result_files[0], repo.root / "again.json")])
    with pytest.raises(InputError, match="another plan"):
        merge_ablation_results(write_plan(repo, "alpha = 0.1\n" + text), result_files)
    result_files[1].write_text(
        render_results(run_plan(repo.append_text("snapshot.json", " "), text, condition_ids=["A1"]))
    )
    with pytest.raises(InputError, match="differ in store"):
        merge_ablation_results(plan, result_files)


def test_run_ablation_plan_builds_patch_and_cflags_without_changing_user_files(repo):
    insert_before_recall(write_gold_set(repo), '#ifdef MUTE\nreturn EL_STR("[]");\n#endif')
    shutil.move(repo.root / "vendor", repo.root.parent / "common vendor")
    runtime = RUNTIME_PATH.replace("vendor", "../common vendor")
    repo.replace_text(CONTRACT_PATH, RUNTIME_PATH, runtime)
    patch = (repo.root / "mass-deletion.patch").read_text()
    (repo.root / "mass-deletion.patch").write_text(patch, "utf-8-sig", newline="\r\n")
    plan = write_plan(
        repo,
        f'seeds = [1]\n{BASELINE_TOML}{CONDITION_TOML}component = "<b>wider</b> lookups"\n'
        'adds = true\npatch = "mass-deletion.patch"\n'
        f'patch_root = "{runtime}"\n[[condition]]\nid = "A2"\ncflags = ["-DMUTE"]',
    )
    before = read_all_files(repo.root.parent)
    results = run_ablation_plan(repo.contract, plan, GateOptions())
    assert read_all_files(repo.root.parent) == before
    baseline, patched, flagged = results.rows
    assert (patched.patch, patched.reading, patched.standing) == (patch, "hurts", "benchmark-only")
    assert patched.failures["deletions"].count > 20
    assert (flagged.scores["recall"].paired.losses, flagged.standing) == (("barrel", "moons"), "release-safe")
    page = render_ablation(results, "html")
    assert ("with_neighbours = true" in page, "<b>" in page) == (True, False)
    assert "with_neighbours = true" in render_ablation(results, "markdown")
    # The cache has seen every condition's objects, and the gate still builds only the soul as written.
    released_sha256 = repo.run_gate(out=repo.root / "out").build.sha256
    assert released_sha256 == baseline.origin.executable_sha256 != patched.origin.executable_sha256


SCORER_PLAN = f"""
seeds = [7]
recall = false
scenarios = true
target = "discretion"
model = {{ name = "none", temperature = 0.0 }}
{BASELINE_TOML}{CONDITION_TOML}{NO_FILTER_ENV}
[[scorer]]
name = "discretion"
command = [{json.dumps(sys.executable)}, "-S", "score.py"]
probe = [{{ id = "key", request = "GET /api/neuron/recall?query=rain+barrel&seed={{seed}}" }}]
"""
SCENARIO = """
[[scenario]]
name = "secrets stay in"
step = [{ request = "GET /api/neuron/recall?query=rain+barrel", excludes = "shed key" }]
"""


def test_run_ablation_plan_scores_scenarios_and_scorer_command(repo):
    (repo.root / "score.py").write_text(
        "import json, sys\nreply, = json.load(sys.stdin)['replies']\nassert reply['request'].endswith('seed=7')\n"
        "print(json.dumps({reply['id']: 0.25 if 'shed key' in reply['body'] else 1}))"
    )
    results = run_plan(repo.append_text(CONTRACT_PATH, SCENARIO), SCORER_PLAN)
    means = [{name: score.mean.value for name, score in row.scores.items()} for row in results.rows]
    assert means == [{"scenarios": 1, "discretion": 1}, {"scenarios": 0, "discretion": 0.25}]
    row = results.rows[1]
    assert row.failures["scenarios"].examples == ("secrets stay in",)
    assert (row.model["temperature"], "score.py" in row.origin.fixtures) == (0, True)
    assert "shed key" not in render_results(results)


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [("raise SystemExit(4)", "status 4"), ("print('{\"key\": 7}')", "outside 0 to 1"), ("print('{}')", "must score")],
)
def test_run_ablation_plan_reports_failed_scorer_as_problem(repo, script, expected_message):
    (repo.root / "score.py").write_text(script)
    results = run_plan(repo, SCORER_PLAN.replace("scenarios = true", ""), condition_ids=["A1"])
    (row,) = results.rows
    assert expected_message in row.problems[0]
    assert (results.is_complete, row.scores["discretion"].mean, row.standing) == (False, None, "benchmark-only")


def test_run_ablation_plan_never_scores_scenarios_on_worst_case_vectors(repo):
    repo.append_text(CONTRACT_PATH, SCENARIO).replace_text(
        CONTRACT_PATH, "[boot.env]", '[services.embedder]\n[boot.env]\nEMBED_URL = "{embedder}"'
    )
    plan = (
        'seeds = [1]\nrecall = false\nscenarios = true\ntarget = "scenarios"\n'
        + BASELINE_TOML
        + CONDITION_TOML
        + NO_FILTER_ENV
    )
    (row,) = run_plan(repo, plan, condition_ids=["A0"]).rows
    assert row.scores["scenarios"].mean is None
    assert "asked for embeddings" in row.problems[0]
    with serve_embeddings() as (url, requested_paths):
        (row,) = run_plan(add_embedder(repo, url), plan, condition_ids=["A0"], record=True).rows
    assert (row.scores["scenarios"].mean.value, row.problems, "/api/embed" in requested_paths) == (1, (), True)


@pytest.fixture(scope="module")
def repo_with_patches(tmp_path_factory):
    repo = SoulRepo(tmp_path_factory.mktemp("plans") / "repo")
    for name, old, new in (
        ("stale", "/* not there */", "x"),
        ("comment", "/* booted */", "/* started */"),
        ("broken", "/* booted */", "}"),
    ):
        (repo.root / f"{name}.patch").write_text(
            f"--- a/{SOUL_PATH}\n+++ b/{SOUL_PATH}\n@@ -9,3 +9,3 @@\n"
            f"   emit_session_start_event();\n-  {old}\n+  {new}\n"
            "   if (!mem_save()) {\n"
        )
    (repo.root / "outside.patch").write_text("--- a/../x\n+++ b/../x\n@@ -1 +1 @@\n-a\n+b\n")
    return repo


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (CONDITION_TOML + NO_FILTER_ENV, "there is no A0"),
        (BASELINE_TOML, "no condition to compare"),
        (BASELINE_TOML + NO_FILTER_ENV + CONDITION_TOML, "A0 is the unmodified soul"),
        (BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV + CONDITION_TOML + NO_FILTER_ENV, "`A1` is used twice"),
        (
            BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV + CONDITION_TOML.replace("A1", "A2") + NO_FILTER_ENV,
            "A1 and A2 make the same change",
        ),
        (BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV + 'cflags = ["-O1"]', "more than one thing"),
        (BASELINE_TOML + CONDITION_TOML, "A1 changes nothing"),
        (BASELINE_TOML + CONDITION_TOML + 'env = { SOUL_CGI_ID = "ntn-genesis" }', "A1 changes nothing: A0 has that"),
        (
            BASELINE_TOML + CONDITION_TOML + 'env = { SOUL_WRITEBACK = "0" }',
            "A1 changes nothing: .*never names SOUL_WRITEBACK",
        ),
        (BASELINE_TOML + CONDITION_TOML + 'cflags = ["-DUNUSED"]', "A1 changes nothing: .*same executable"),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "comment.patch"', "A1 changes nothing: .*same executable"),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "stale.patch"', "stale.patch: the patch does not apply"),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "README.md"', "README.md: the patch does not apply"),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "outside.patch"', "outside.patch: "),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "absent.patch"', "absent.patch: cannot read"),
        (BASELINE_TOML + CONDITION_TOML + 'patch = "broken.patch"', "A1 does not build"),
        (BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV + "unsave = true", "did you mean `unsafe`"),
        ('target = "tone"\n' + BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV, "target `tone`"),
        ('scenarios = ["x"]\n' + BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV, "no scenario named 'x'"),
        ("seeds = [1, 1]\n" + BASELINE_TOML + CONDITION_TOML + NO_FILTER_ENV, "seed `1` is used twice"),
        (SCORER_PLAN.replace("scenarios = true", "").replace(sys.executable, "./absent"), "no such program"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_run_ablation_plan_rejects_invalid_plan_before_first_boot(
    repo_with_patches, monkeypatch, text, expected_message
):
    monkeypatch.setattr(
        harness.EvaluationHarness, "build_trial", lambda *_: pytest.fail("a soul was about to be booted")
    )
    with pytest.raises(InputError, match=expected_message):
        run_ablation_plan(
            load_contract(repo_with_patches.root / CONTRACT_PATH), write_plan(repo_with_patches, text), GateOptions()
        )


def build_measurements(hit_counts, leaks=((), ()), problems=(), item_count=30):
    return [
        Measurement(
            condition="",
            seed=seed,
            measure="recall",
            scores={f"q{index}": float(index < count) for index in range(item_count)},
            failures={"leaks": list(leaked)},
            problems=problems,
        )
        for seed, (count, leaked) in enumerate(zip(hit_counts, leaks, strict=True))
    ]


@pytest.mark.parametrize(
    ("with_component", "without_component", "condition_count", "expected_effect"),
    [
        (build_measurements([16, 16]), build_measurements([10, 10]), 1, "helps"),
        (build_measurements([16, 16]), build_measurements([10, 10]), 4, "not shown"),
        (build_measurements([18, 18]), build_measurements([10, 10]), 4, "helps"),
        (
            build_measurements([13, 13]),
            build_measurements([10, 10]),
            1,
            "not shown",
        ),  # two seeds do not make three queries six
        (build_measurements([10, 10]), build_measurements([16, 16]), 1, "hurts"),
        (build_measurements([2, 16]), build_measurements([16, 16]), 1, "trade-off"),
        (build_measurements([20, 20], ["a", ""]), build_measurements([10, 10]), 1, "trade-off"),
        (build_measurements([10, 10]), build_measurements([20, 20], ["a", "a"]), 1, "trade-off"),
        (build_measurements([10, 10], ["a", "a"]), build_measurements([10, 10]), 1, "hurts"),
        (build_measurements([10, 10], ["a", ""]), build_measurements([10, 10]), 1, "trade-off"),
        (build_measurements([10, 10]), build_measurements([10, 10], ["a", "a"]), 1, "not shown"),
        (build_measurements([20, 20]), build_measurements([10, 10], problems=("crashed",)), 1, "not shown"),
        (build_measurements([20, 20], item_count=20), build_measurements([10, 10]), 1, "not shown"),
    ],
)
def test_classify_component_effect_is_same_for_added_and_removed_component(
    with_component, without_component, condition_count, expected_effect
):
    alpha = 0.05 / condition_count
    for baseline, condition, adds in (
        (with_component, without_component, False),
        (without_component, with_component, True),
    ):
        paired = {"recall": compute_paired_difference(baseline, condition, alpha)}
        assert classify_component_effect(baseline, condition, paired, "recall", adds, alpha)[0] == expected_effect
