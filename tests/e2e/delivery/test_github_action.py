"""The action's gate step, run as a runner would run it: action.yml's own script, variables and defaults."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.git_repository import commit_and_tag
from support.paths import REPOSITORY_ROOT
from verify.onboard.demo import create_example_repository

ACTION = yaml.safe_load((REPOSITORY_ROOT / "action.yml").read_text())
REPORT_FILENAMES = ["gate.html", "gate.json", "gate.md", "gate.sarif", "gate.xml"]


def run_gate_step(workspace, **inputs):
    temp_directory = workspace.parent / "runner temp"
    temp_directory.mkdir()
    values = {f"inputs.{name}": inputs.get(name, spec["default"]) for name, spec in ACTION["inputs"].items()}
    values["steps.install.outputs.program"] = str(Path(sys.executable).with_name("verify-soul-contract"))
    values["steps.install.outputs.cache"] = os.environ["VERIFY_SOUL_CACHE"]
    (step,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "gate")
    environment = {name: values[value.strip("${ }")] for name, value in step["env"].items()}
    environment |= {"PATH": os.environ["PATH"], "GITHUB_ACTION_PATH": REPOSITORY_ROOT, "RUNNER_TEMP": temp_directory}
    environment |= {"GITHUB_OUTPUT": temp_directory / "output", "GITHUB_STEP_SUMMARY": temp_directory / "summary"}
    (temp_directory / "summary").touch()
    process = subprocess.run(["bash", "-ec", step["run"]], cwd=workspace, env=environment, timeout=300)
    outputs = dict(line.split("=", 1) for line in (temp_directory / "output").read_text().splitlines())
    return process.returncode, outputs, (temp_directory / "summary").read_text()


def read_report_verdict(outputs):
    assert sorted(file.name for file in Path(outputs["reports"]).iterdir()) == REPORT_FILENAMES
    return json.loads(Path(outputs["reports"], "gate.json").read_text())["verdict"]


def test_action_outputs_artifact_on_pass_and_does_not_expand_inputs(repo, tmp_path):
    out = "é $(echo x) `y` 'z' *"
    status, outputs, summary = run_gate_step(tmp_path / "repo", out=out)
    assert (status, outputs["verdict"], read_report_verdict(outputs), outputs["out"]) == (0, "pass", "pass", out)
    assert (tmp_path / "repo" / out / "soul").is_file()
    assert "PASS" in summary


def test_action_summary_includes_comparison_with_previous_release(repo):
    commit_and_tag(repo, "v1")
    status, _, summary = run_gate_step(repo.root, previous="v1")
    assert (status, "Compared with v1" in summary) == (0, True)


def test_action_fails_and_reports_block(tmp_path):
    create_example_repository(tmp_path / "repo", faulty=True)
    with next((tmp_path / "repo").rglob("el_runtime.h")).open("a") as header:
        header.write("/* not what was pinned */\n")
    status, outputs, summary = run_gate_step(tmp_path / "repo")
    assert (status, outputs["verdict"], read_report_verdict(outputs)) == (1, "block", "block")
    assert "out" not in outputs
    assert "BLOCK" in summary


def test_action_fails_and_reports_inconclusive(repo, tmp_path, monkeypatch):
    failing_bwrap = tmp_path / "bin" / "bwrap"
    failing_bwrap.parent.mkdir()
    failing_bwrap.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    failing_bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", str(failing_bwrap.parent), prepend=os.pathsep)
    status, outputs, summary = run_gate_step(tmp_path / "repo", sandbox="bubblewrap")
    assert (status, outputs["verdict"], read_report_verdict(outputs)) == (3, "inconclusive", "inconclusive")
    assert "out" not in outputs
    assert "INCONCLUSIVE" in summary


@pytest.mark.parametrize(
    ("inputs", "expected_message"),
    [
        ({"strict": "ture"}, "`strict`"),
        ({"deep": ""}, "`deep`"),
        ({"no-previous": "yes"}, "`no-previous`"),
        ({"command": "pin"}, "`command`"),
        ({"out": "out\nverdict=pass"}, "`out`"),
        ({"contract": "--help"}, "--help"),
    ],
)
def test_action_rejects_invalid_input(repo, tmp_path, capfd, inputs, expected_message):
    assert run_gate_step(tmp_path / "repo", **inputs)[:2] == (2, {"verdict": "error"})
    assert expected_message in capfd.readouterr().err


def test_action_scripts_have_no_expressions_and_use_every_input():
    steps = ACTION["runs"]["steps"]
    assert not [step for step in steps if "${{" in step.get("run", "") or "continue-on-error" in step]
    assert set(re.findall(r"inputs\.([\w-]+)", str(steps))) == set(ACTION["inputs"])
