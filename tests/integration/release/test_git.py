import pytest

from support.git_repository import run_git
from support.release_builder import run_offline_cli, write_release
from verify.base.errors import InputError
from verify.base.git import SourceState, get_source_state, resolve_commit


def test_get_source_state_reports_clean_tree(git_repository, monkeypatch):
    (git_repository / "build.log").touch()
    monkeypatch.setenv("GIT_DIR", "elsewhere")
    assert get_source_state(git_repository / "dist") == SourceState(run_git(git_repository, "rev-parse", "HEAD"), False)


@pytest.mark.parametrize("index_flag", ["--no-skip-worktree", "--skip-worktree", "--assume-unchanged"])
def test_get_source_state_detects_edit_hidden_from_git_status(index_flag, git_repository):
    run_git(git_repository, "update-index", index_flag, "dist/soul.c")
    assert get_source_state(git_repository).is_dirty is False
    (git_repository / "dist" / "soul.c").write_text("int patched;")
    assert get_source_state(git_repository, [git_repository / "dist"]).is_dirty is True


def test_get_source_state_treats_untracked_files_as_dirty_except_outputs(git_repository):
    run_git(git_repository, "config", "status.showUntrackedFiles", "no")
    (git_repository / "out").mkdir()
    (git_repository / "out" / "soul").touch()
    assert get_source_state(git_repository).is_dirty is True
    assert get_source_state(git_repository, [git_repository / "out"]).is_dirty is False
    assert get_source_state(git_repository, [git_repository]).is_dirty is True


def test_get_source_state_gives_reason_for_missing_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert get_source_state(tmp_path) == SourceState(None, None, "not in a git repository")
    run_git(tmp_path, "init", "-q")
    assert get_source_state(tmp_path) == SourceState(None, None, "the git repository has no commit")
    monkeypatch.setenv("PATH", "")
    assert get_source_state(tmp_path) == SourceState(None, None, "git is not installed")


def test_get_source_state_raises_for_corrupt_repository(git_repository):
    (git_repository / ".git" / "index").write_bytes(b"junk" * 20)
    with pytest.raises(InputError, match="git cannot read the repository"):
        get_source_state(git_repository)


def test_resolve_commit_accepts_revisions_and_rejects_invalid_ones(git_repository, tmp_path, signer, key_files):
    run_git(git_repository, "tag", "-am", "one", "v1")
    head = run_git(git_repository, "rev-parse", "HEAD")
    assert {resolve_commit(revision, git_repository) for revision in ("HEAD", "v1", head[:8], head.upper())} == {head}
    for revision in ("", "v2", "--all", "^HEAD"):
        with pytest.raises(InputError, match="names no commit"):
            resolve_commit(revision, git_repository)
    artifact = write_release(tmp_path / "out", signer, get_source_state(git_repository))
    process = run_offline_cli("-C", git_repository, "verify-release", artifact, "--key", key_files[1], "--commit", "v1")
    assert process.returncode == 0
