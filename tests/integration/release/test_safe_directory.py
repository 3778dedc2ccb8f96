"""A checkout that git considers to be owned by another user, as in a container job."""

import os
import re

import pytest

from support.git_repository import run_git
from verify.base.git import (
    UnsafeRepositoryError,
    export_commit,
    find_previous_tag,
    get_source_state,
    list_unignored_files,
    resolve_commit,
    resolve_local_commit,
)


@pytest.fixture
def checkout(git_repository, monkeypatch):
    run_git(git_repository, "tag", "v1")
    run_git(git_repository, "commit", "-qm", "second", "--allow-empty")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.delenv("GIT_CONFIG_COUNT", raising=False)
    return git_repository


@pytest.mark.parametrize(
    "read_repository",
    [
        get_source_state,
        lambda root: resolve_commit("v1", root),
        lambda root: resolve_local_commit("v1", root),
        lambda root: find_previous_tag(root / "dist/soul.c"),
    ],
)
def test_unsafe_repository_error_names_fix_command(checkout, read_repository):
    command = f"`git config --global --add safe.directory '{checkout}'`"
    with pytest.raises(UnsafeRepositoryError, match=re.escape(command)):
        read_repository(checkout)


def test_list_unignored_files_returns_nothing_in_unsafe_repository(checkout):
    assert list_unignored_files(checkout) == []


@pytest.mark.parametrize("scope", ["SYSTEM", "GLOBAL", "COUNT"])
def test_git_commands_honour_safe_directory_setting(checkout, scope, tmp_path, monkeypatch):
    config_file = tmp_path / "gitconfig"
    config_file.write_text(f"[safe]\ndirectory = {checkout}\n")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", "safe.directory")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", str(checkout))
    monkeypatch.setenv(f"GIT_CONFIG_{scope}", "1" if scope == "COUNT" else str(config_file))
    assert get_source_state(checkout / "dist").is_dirty is False
    assert find_previous_tag(checkout / "dist/soul.c") == "v1"
    directory = export_commit(resolve_local_commit("v1", checkout), checkout / "dist", tmp_path / "target")
    assert (directory / "soul.c").read_text() == "int main;"
