"""Run the commands in docs/releases.md: create a real release, publish it, and reproduce it from a fresh clone."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support.paths import REPOSITORY_ROOT
from support.soul_repo import CLI_PATH, CONTRACT_PATH, RUNTIME_PATH, SNAPSHOT_PATH, SOUL_PATH, SoulRepo
from verify.base.files import compute_sha256
from verify.report.formats import load_report

MANUAL_TEXT = (REPOSITORY_ROOT / "docs/releases.md").read_text()
PUBLISHED_DIRECTORY = "releases/v1.0.0"
GIT_IDENTITY_VARIABLES = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The directory in which the documented commands ran. The snapshot is git-ignored, so the clone has none."""
    workspace = tmp_path_factory.mktemp("workspace")
    repo = SoulRepo(workspace / "soul").append_text(".gitignore", SNAPSHOT_PATH)
    environment = {
        **dict.fromkeys(GIT_IDENTITY_VARIABLES, "dev@example.com"),
        "HOME": workspace,
        "REPOSITORY": repo.root,
        "GIT_CONFIG_NOSYSTEM": "1",
        "PATH": f"{Path(CLI_PATH).parent}:{os.environ['PATH']}",
        "VERIFY_SOUL_CACHE": os.environ["VERIFY_SOUL_CACHE"],
    }
    script = "git init -q; git add .; git commit -qm soul\n" + "".join(re.findall(r"(?s)```sh\n(.*?)```", MANUAL_TEXT))
    process = subprocess.run(["bash", "-ec", script], cwd=repo.root, env=environment, capture_output=True, timeout=600)
    assert process.returncode == 0, (process.stdout + process.stderr).decode()
    (workspace / "log").write_bytes(process.stdout + process.stderr)
    return workspace


@pytest.fixture
def clone(workspace, tmp_path):
    repo = SoulRepo.__new__(SoulRepo)
    repo.root = shutil.copytree(workspace / "audit", tmp_path / "clone")
    return repo


def run_rebuild(clone, workspace):
    """Return the exit code and the output of `rebuild`, and the subjects of the differences that it lists."""
    process = clone.run_cli("rebuild", workspace / PUBLISHED_DIRECTORY / "soul", "--key", "release.pub")
    return process.returncode, process.stdout, re.findall(r"(?m)^  - ([^:]+):", process.stdout)


def test_documented_commands_publish_booted_artifact_that_clone_reproduces(workspace):
    released_files = sorted(file.name for file in (workspace / "soul/out").iterdir())
    assert released_files == ["soul", "soul.cdx.json", "soul.debug", "soul.report.json", "soul.sigstore.json"]
    result = load_report(workspace / "soul/out/soul.report.json")
    digest = compute_sha256((workspace / PUBLISHED_DIRECTORY / "soul").read_bytes())
    assert (result.deep, result.checks[-1].id, result.build.sha256) == (True, "release", digest)
    log = (workspace / "log").read_text()
    assert "This checkout builds the same bytes." in log
    assert not re.search("Different here|dirty", log)
    assert all(expected in log for expected in ("no earlier tag", "rollback not tried", "Stores: 0 of 2 failed"))
    assert not (workspace / "audit" / SNAPSHOT_PATH).exists()


def test_sbom_identifies_linked_libraries(workspace):
    text = (workspace / PUBLISHED_DIRECTORY / "soul.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    assert str(workspace) not in text
    components = {component["name"]: component for component in json.loads(text)["components"]}
    file = subprocess.check_output(["cc", "-print-file-name=libc.so.6"], text=True).strip()
    assert components["libc.so.6"]["hashes"][0]["content"] == compute_sha256(Path(file).read_bytes())
    assert components["libc.so.6"]["version"].startswith(os.confstr("CS_GNU_LIBC_VERSION").split()[1])
    assert components["crti.o"]["description"] == "Linked into the executable"


def test_rebuild_lists_inputs_that_differ(workspace, clone):
    clone.insert_at_boot("engram_node_count();")
    clone.replace_text(f"{RUNTIME_PATH}/README.md", "#", "##")
    clone.replace_text(CONTRACT_PATH, '"-O0"', '"-O0", "-g"')
    exit_code, output, differences = run_rebuild(clone, workspace)
    assert exit_code == 1
    assert ".text" in output
    files = [f"contract {CONTRACT_PATH}", "lock soul-contract.lock", "source soul.c", "runtime file README.md"]
    assert differences == ["uncommitted here", *files, "flags"]


def test_rebuild_reports_different_compiler(workspace, clone, tmp_path, monkeypatch):
    (tmp_path / "cc").write_text(
        f'#!/bin/sh\ncase "$1" in -###) echo "other version 99" >&2;; esac\nexec {shutil.which("cc")} "$@" -fno-ident\n'
    )
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    clone.append_text(SOUL_PATH, "/* a comment changes no byte */")
    _, output, differences = run_rebuild(clone, workspace)
    assert differences == ["uncommitted here", "source soul.c", "compiler"]
    assert "other version 99 here" in output


def test_rebuild_rejects_broken_checkout_and_unsigned_artifact(workspace, clone, tmp_path):
    exit_code, output, _ = run_rebuild(clone.append_text(SOUL_PATH, "#error broken"), workspace)
    assert exit_code == 1
    assert "does not build" in output
    copy = shutil.copytree(workspace / PUBLISHED_DIRECTORY, tmp_path / "copy")
    (copy / "soul").write_bytes(b"other")
    process = clone.run_cli("rebuild", copy / "soul", "--key", "release.pub")
    assert (process.returncode, process.stdout) == (1, "")
    assert "other bytes" in process.stderr
