"""An output never overwrites an input, and a failed run leaves no stale output."""

import subprocess
from pathlib import Path

import pytest

from support.evaluation import GOLD_PATH, write_gold_set
from support.soul_repo import CLI_PATH, CONTRACT_PATH, RUNTIME_PATH


@pytest.mark.parametrize("name", [GOLD_PATH, f"{RUNTIME_PATH}/el_runtime.h", "out/soul"])
def test_check_rejects_report_path_of_input_or_artifact(repo, name):
    write_gold_set(repo)
    process = repo.run_cli("check", "--out", "out", "--report", f"json={name}")
    assert process.returncode == 2
    assert "a report cannot go there" in process.stderr
    assert (repo.root / name).exists() == (name != "out/soul")


def test_check_leaves_no_artifact_if_verdict_cannot_be_printed(repo):
    with Path("/dev/full").open("wb") as full_device:
        process = subprocess.run(
            [CLI_PATH, "--out", "out"], cwd=repo.root, stdout=full_device, stderr=full_device, timeout=120
        )
    assert process.returncode != 0
    assert not list((repo.root / "out").iterdir())


def test_measurement_commands_remove_stale_reports_on_error_but_keep_inputs(repo):
    write_gold_set(repo)
    recall_arguments = ("recall", "--report", "json=run.json", "--report", "trec=run.trec")
    assert repo.run_cli(*recall_arguments).returncode == 0
    assert repo.run_cli("compare", "run.json", "run.json", "--report", "json=run.json").returncode == 2
    (repo.root / "part.json").write_bytes((repo.root / "run.json").read_bytes())
    repo.append_text(CONTRACT_PATH, "[oops")
    assert repo.run_cli(*recall_arguments).returncode == 2
    assert not list(repo.root.glob("run.*"))
    ablate_arguments = ("ablate", "no-plan.toml", "--report", "json=part.json")
    assert repo.run_cli(*ablate_arguments, "--merge", "part.json").returncode == 2
    assert (repo.root / "part.json").exists()
    assert repo.run_cli(*ablate_arguments).returncode == 2
    assert not (repo.root / "part.json").exists()
