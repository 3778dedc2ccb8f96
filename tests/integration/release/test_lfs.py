"""Repositories that keep files in Git LFS, created with the real git-lfs."""

import os
import re
import shutil

import pytest

from support.git_repository import commit_and_tag, run_git
from support.release_builder import require_tool
from support.soul_repo import (
    CONTRACT_PATH,
    RUNTIME_PATH,
    SNAPSHOT_PATH,
    SOUL_PATH,
    get_deciding_findings,
    get_finding_codes,
)
from verify.base.errors import InputError
from verify.base.git import export_commit, find_previous_tag, list_changed_files, read_file_at_commit
from verify.base.lfs import LfsPointerError, parse_pointer
from verify.base.run_resources import RunResources
from verify.gate.previous_release import check_out_revision
from verify.release.key_isolation import validate_key_isolation

POINTER_TEXT = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
FIXTURE_PATH = "safety-contact.json"


def track_in_lfs(root, *patterns):
    require_tool(shutil.which("git-lfs"), "git-lfs")
    run_git(root, "init", "-q")
    run_git(root, "lfs", "install", "--local", "--skip-repo")
    run_git(root, "lfs", "track", *patterns)


def commit_data(root, content):
    (root / "data.bin").write_text(content)
    run_git(root, "add", ".")
    run_git(root, "commit", "-qm", content)
    return run_git(root, "rev-parse", "HEAD")


@pytest.fixture
def lfs_repository(git_repository):
    track_in_lfs(git_repository, "*.bin")
    commit_data(git_repository, "first")
    run_git(git_repository, "tag", "v1")
    commit_data(git_repository, "second")
    return git_repository


def hide_git_lfs(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.mark.parametrize("layout", ["plain", "worktree", "shared clone", "lfs.storage", "no git-lfs"])
def test_git_reads_revision_from_local_lfs_objects(lfs_repository, layout, tmp_path, monkeypatch):
    root = lfs_repository
    revision = run_git(lfs_repository, "rev-parse", "v1")
    if layout == "worktree":
        root = tmp_path / "worktree"
        run_git(lfs_repository, "worktree", "add", "-q", "--detach", root)
    elif layout == "shared clone":
        root = tmp_path / "clone"
        run_git(lfs_repository, "clone", "-q", "--shared", "--no-checkout", ".", root)
    elif layout == "lfs.storage":
        (root / ".git/lfs").rename(root / ".git/elsewhere")
        run_git(root, "config", "lfs.storage", "elsewhere")
    elif layout == "no git-lfs":
        hide_git_lfs(tmp_path, monkeypatch)
    assert read_file_at_commit(revision, root / "data.bin") == b"first"
    assert (export_commit(revision, root, tmp_path / "target") / "data.bin").read_text() == "first"


def test_git_reports_corrupt_lfs_object_as_missing_and_still_finds_tag(lfs_repository):
    for file in (lfs_repository / ".git/lfs/objects").glob("*/*/*"):
        file.unlink()
        file.write_text("wrong")
    revision = run_git(lfs_repository, "rev-parse", "v1")
    with pytest.raises(InputError, match=f"git lfs fetch origin {revision}"):
        read_file_at_commit(revision, lfs_repository / "data.bin")
    assert find_previous_tag(lfs_repository / "data.bin") == "v1"


@pytest.mark.parametrize("index_flag", ["--no-assume-unchanged", "--assume-unchanged"])
@pytest.mark.parametrize("is_installed", [True, False])
def test_list_changed_files_reports_lfs_file_only_if_content_changed(
    lfs_repository, is_installed, index_flag, tmp_path, monkeypatch
):
    run_git(lfs_repository, "update-index", index_flag, "data.bin")
    if not is_installed:
        hide_git_lfs(tmp_path, monkeypatch)
    os.utime(lfs_repository / "data.bin", (1, 1))
    assert list_changed_files(lfs_repository) == []
    (lfs_repository / "data.bin").write_text("edited")
    assert list_changed_files(lfs_repository) == ["data.bin"]


def test_previous_release_passes_without_its_snapshot_and_is_inconclusive_without_its_fixture(repo, key_files):
    track_in_lfs(repo.root, SNAPSHOT_PATH, FIXTURE_PATH, SOUL_PATH)
    commit_and_tag(repo, "v1")
    for name in (SNAPSHOT_PATH, FIXTURE_PATH, SOUL_PATH):
        repo.append_text(name, "")

    def delete_object(name):
        oid = parse_pointer(run_git(repo.root, "show", f"v1:{name}").encode()).oid
        next((repo.root / ".git/lfs/objects").rglob(oid)).unlink()

    delete_object(SNAPSHOT_PATH)
    assert repo.run_gate(previous="v1", smoke=True).verdict == "pass"
    with RunResources() as resources:
        previous = check_out_revision("v1", repo.contract, resources)
        assert validate_key_isolation(key_files[0], previous.contract, ()) == key_files[0]
    delete_object(FIXTURE_PATH)
    result = repo.run_gate(previous="v1", smoke=True)
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"release.previous_not_built"})
    assert re.search(
        f"{FIXTURE_PATH} is stored in Git LFS.*git lfs fetch origin", get_deciding_findings(result)[0].message
    )


@pytest.mark.parametrize(
    "name",
    [
        SNAPSHOT_PATH,
        FIXTURE_PATH,
        SOUL_PATH,
        CONTRACT_PATH,
        "soul-contract.lock",
        f"{RUNTIME_PATH}/el_json.c",
        "dist/x.h",
        "libx.a",
    ],
)
def test_gate_names_unfetched_lfs_input(repo, name):
    if name == "dist/x.h":
        repo.add_declarations('#include "x.h"')
    elif name == "libx.a":
        repo.replace_text(CONTRACT_PATH, "libs = [", 'libs = ["-L.", "x", ')
    (repo.root / name).write_text(POINTER_TEXT)
    with pytest.raises(LfsPointerError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
        repo.run_gate(smoke=True)


def test_gate_rejects_unfetched_gold_set(repo):
    (repo.root / repo.contract.recall.gold).write_text(POINTER_TEXT)
    with pytest.raises(LfsPointerError):
        repo.run_gate(smoke=True)


@pytest.mark.parametrize("command", [("diff",), ("restore", "--out", "restored.json")])
@pytest.mark.parametrize("files", [("pointer.json", SNAPSHOT_PATH), (SNAPSHOT_PATH, "pointer.json")])
def test_recovery_commands_name_unfetched_lfs_input(repo, command, files):
    (repo.root / "pointer.json").write_text(POINTER_TEXT, newline="\r\n")
    process = repo.run_cli(*command, *files)
    assert process.returncode == 2
    assert "pointer.json: this is a Git LFS pointer" in process.stderr


def test_parse_pointer_rejects_text_that_quotes_pointer():
    assert parse_pointer(POINTER_TEXT.encode()).size == 12345
    assert parse_pointer(f"{POINTER_TEXT}and more".encode()) is None
    assert parse_pointer(f"# {POINTER_TEXT}".encode()) is None
