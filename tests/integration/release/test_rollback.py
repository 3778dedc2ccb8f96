"""`--previous` with real builds, and the revision that `release` selects."""

import json
import shutil

import pytest

import verify
from support.git_repository import commit_and_tag, run_git
from support.release_gate import gate_without_deep_trials  # noqa: F401
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SOUL_PATH, get_finding_codes
from verify.base.git import export_commit, find_previous_tag
from verify.gate.options import GateOptions
from verify.release import pipeline
from verify.report.formats import REPORT_FORMATS, render_report

LOOKUP_SOURCE = f"{RUNTIME_PATH}/engram_lookup.c"
SNAPSHOT_SOURCE = f"{RUNTIME_PATH}/engram_snapshot.c"
EXACT_SEARCH = "with_neighbours = matching == BY_TERMS;"
NEIGHBOUR_SEARCH = "with_neighbours = true;"
WRITE_SCENARIO = (
    '[[scenario]]\nname = "write"\nstep = [{ request = "POST /api/neuron/memory", json = { content = "Tea." } }]'
)


def get_hit_counts(result, function):
    row = next(row for row in result.previous.compared if row.kind == "search" and function in row.name)
    return row.before, row.now


@pytest.mark.parametrize("preserves_unknown_lists", [False, True])
def test_rollback_check_blocks_lost_edges(repo, preserves_unknown_lists):
    if not preserves_unknown_lists:
        repo.replace_text(SNAPSHOT_SOURCE, "put_compact(&other_members, part.key, part.end);", "if (1) continue;")
    commit_and_tag(repo.append_text(CONTRACT_PATH, WRITE_SCENARIO), "v1")
    repo.replace_text(SNAPSHOT_SOURCE, r"],\"edges\":[", r"],\"links\":[")
    repo.replace_text(SNAPSHOT_SOURCE, 'has_key(part, "edges")', 'has_key(part, "edges") || has_key(part, "links")')
    result = verify.check(repo.root / CONTRACT_PATH, previous="v1")
    assert get_finding_codes(result) == {"release.rollback_loss"}
    assert "edges" in result.findings[0].message
    assert {row.name for row in result.previous.compared if row.kind == "field"} == {
        "top-level links",
        "top-level edges",
    }


def test_rollback_check_finds_write_unreadable_by_previous_release_without_scenario(repo):
    """This build saves to a second file next to the imported store, which the previous release never reads."""
    open_second_file = """  el_val_t live = el_str_concat(snapshot_path, EL_STR(".live"));
  if (fs_exists(live)) snapshot_path = live;
  mem_open();
  snapshot_path = live;"""
    commit_and_tag(repo, "v1").replace_text(SOUL_PATH, "  mem_open();", open_second_file)
    findings = repo.run_gate(previous="v1").findings
    messages = [finding.message for finding in findings if finding.code == "release.rollback_loss"]
    assert any("was acknowledged" in message for message in messages)


def test_release_comparison_shows_incident_in_every_report(repo):
    result = (
        commit_and_tag(repo, "v1").replace_text(LOOKUP_SOURCE, EXACT_SEARCH, NEIGHBOUR_SEARCH).run_gate(previous="v1")
    )
    assert result.verdict == "block"
    previous_count, current_count = get_hit_counts(result, "emit_session_start_event")
    assert previous_count < 20 < current_count
    for format in set(REPORT_FORMATS) - {"json"}:
        assert f"{previous_count} before, {current_count} now" in render_report(result, format), format


def test_faulty_previous_release_does_not_block_its_fix(repo):
    repo.replace_text(LOOKUP_SOURCE, EXACT_SEARCH, NEIGHBOUR_SEARCH).append_text(
        "build.sh", "cc -I vendor/el-runtime/v0.9.0 dist/soul.c"
    )
    commit_and_tag(repo, "v1").replace_text(LOOKUP_SOURCE, NEIGHBOUR_SEARCH, EXACT_SEARCH).replace_text(
        "build.sh", "v0.9.0", "v1.0.0-20260501"
    )
    result = repo.run_gate(previous="v1")
    assert result.verdict == "pass"
    assert not {finding.code for finding in result.findings} & {"pin.other_runtime", "release.previous_broken"}
    assert any(fault.startswith("forget.unexpected") for fault in result.previous.own_faults)


def test_previous_release_has_own_environment_and_shares_ignored_fixture(repo):
    commit_and_tag(
        repo.append_text(".gitignore", "safety-contact.json").append_text(CONTRACT_PATH, WRITE_SCENARIO), "v1"
    )
    repo.replace_text(SOUL_PATH, "NEURON_PORT", "PORT").replace_text(CONTRACT_PATH, "NEURON_PORT", "PORT")
    repo.replace_text(CONTRACT_PATH, "[boot]", "[boot]\nport = 7801")
    process = repo.run_cli("check", "--previous", "v1", "--report", "json=-")
    result = json.loads(process.stdout)
    assert (result["verdict"], result["previous"]["commit"]) == ("pass", run_git(repo.root, "rev-parse", "v1"))
    assert [check["findings"] for check in result["checks"] if check["id"] == "rollback"] == [[]]
    assert {boot["program"] for boot in result["boots"] if boot["name"].endswith("rolled back")} == {"previous"}
    assert "Compared with v1" in process.stderr


def test_previous_release_that_differs_from_its_lock_is_inconclusive(repo):
    pinned_content = (repo.root / LOOKUP_SOURCE).read_bytes()
    commit_and_tag(repo.append_text(LOOKUP_SOURCE, "/* not pinned */"), "v1")
    (repo.root / LOOKUP_SOURCE).write_bytes(pinned_content)
    result = repo.run_gate(previous="v1")
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"release.previous_not_built"})
    assert "engram_lookup.c" in result.findings[0].message


def test_previous_option_rejects_invalid_revision(repo, key_files):
    assert "not in a git repository" in repo.run_cli("check", "--previous", "v1").stderr
    shutil.move(repo.root / CONTRACT_PATH, repo.root / "later")
    shutil.move(commit_and_tag(repo, "v0").root / "later", repo.root / CONTRACT_PATH)
    for arguments, expected_message in (
        (["check", "--previous", "v9"], "names no commit"),
        (["check", "--previous", ""], "names no commit"),
        (["check", "--previous", "v0"], f"has no {CONTRACT_PATH}"),
        (["check", "--previous", "v0", "--previous", "v1"], "give it once"),
        (["release", "--key", key_files[0], "--previous", "v0", "--no-previous"], "not both"),
    ):
        process = repo.run_cli(*arguments)
        assert process.returncode == 2, process.stderr
        assert expected_message in process.stderr


def test_release_signs_rollback_to_latest_tag(repo, signer, key_files):
    commit_and_tag(commit_and_tag(repo, "v1").append_text(SOUL_PATH, "/* next */"), "v2")
    result = pipeline.run_release(repo.contract, GateOptions(out=repo.root / "out"), signer, key_files[0])
    assert result.previous.name.startswith("v1 (")
    output = repo.run_cli("verify-release", "out/soul", "--key", key_files[1]).stdout
    assert f"rollback to {result.previous.name}: no loss" in output


def test_release_warns_with_reason_when_rollback_is_skipped(repo, signer, key_files, tmp_path):
    commit_and_tag(commit_and_tag(repo, "v1").insert_at_boot("no_such_builtin();"), "v2")
    run_git(tmp_path, "clone", "-q", "--depth=1", repo.root.as_uri(), "shallow")
    for root, no_previous, reason in (
        (repo.root, True, "--no-previous"),
        (tmp_path / "shallow", False, "shallow clone"),
    ):
        repo.root = root
        warnings = []
        options = GateOptions(out=tmp_path / "out")
        pipeline.run_release(
            repo.contract, options, signer, key_files[0], warn=warnings.append, no_previous=no_previous
        )
        assert [reason in warning for warning in warnings] == [True]


def test_find_previous_tag_returns_newest_ancestor_with_file(git_repository):
    def commit_with_tags(*tags):
        run_git(git_repository, "add", "-A")
        run_git(git_repository, "commit", "-qm", "next", "--allow-empty")
        for tag in tags:
            run_git(git_repository, "tag", "-am", tag, tag)

    file = git_repository / "dist" / CONTRACT_PATH
    commit_with_tags("v20")
    file.touch()
    commit_with_tags("v1.9", "v1.10")
    assert find_previous_tag(file) is None
    commit_with_tags("v0.5")
    assert find_previous_tag(file) == "v1.10"
    commit_with_tags("v3")
    run_git(git_repository, "checkout", "-q", "HEAD^")
    commit_with_tags()
    assert find_previous_tag(file) == "v0.5"


def test_export_commit_includes_submodules_and_export_ignored_files_and_preserves_index(git_repository, tmp_path):
    run_git(tmp_path, "clone", "-q", git_repository, git_repository / "runtime")
    (git_repository / ".gitattributes").write_text("dist export-ignore")
    run_git(git_repository, "-c", "advice.addEmbeddedRepo=false", "add", "-A")
    run_git(git_repository, "commit", "-qm", "second")
    (git_repository / "dist/soul.c").write_text("staged")
    run_git(git_repository, "add", "dist")
    (tmp_path / "target").mkdir()
    directory = export_commit(
        run_git(git_repository, "rev-parse", "HEAD"), git_repository / "dist", tmp_path / "target"
    )
    assert [(directory / name).read_text() for name in ("soul.c", "../runtime/dist/soul.c")] == ["int main;"] * 2
    assert run_git(git_repository, "status", "--porcelain") == "M  dist/soul.c"
