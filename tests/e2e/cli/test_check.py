import json
import os
import pty
import subprocess

import pytest

import verify
from support.soul_repo import CLI_PATH, CONTRACT_PATH, RUNTIME_PATH, SNAPSHOT_PATH, SoulRepo
from verify.base.errors import InputError
from verify.base.version import __version__
from verify.contract.loosened.revision import find_loosenings_since
from verify.report.formats import REPORT_FORMATS, load_report


def run_git(directory, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(
        ["git", "-C", directory, *identity, *arguments], check=True, capture_output=True, env=env, timeout=60
    )


def commit_all(directory):
    run_git(directory, "init", "-b", "main")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "--allow-empty", "-m", "A commit")


def test_check_base_reports_loosenings_from_subdirectory_with_special_characters(tmp_path):
    repo = SoulRepo(tmp_path / "mon âme [1]")
    commit_all(tmp_path)
    repo.replace_text(CONTRACT_PATH, "keep = 10", "keep = 5").replace_text(f"{RUNTIME_PATH}/README.md", "#", "##")
    process = repo.run_cli("check", "--base", "main", "--report", "json=rapport é.json")
    result = load_report(repo.root / "rapport é.json")
    assert (process.returncode, result.verdict) == (0, "pass")
    assert process.stdout.startswith("Loosened since main (")
    assert [line.partition(":")[0] for line in result.loosened] == [
        "forget rule widened",
        "pinned files changed under the same version, v1.0.0-20260501",
    ]


def test_find_loosenings_ignores_line_endings_and_bom(repo):
    for name in (CONTRACT_PATH, "soul-contract.lock"):
        (repo.root / name).write_bytes(b"\xef\xbb\xbf" + (repo.root / name).read_bytes().replace(b"\n", b"\r\n"))
    commit_all(repo.root)
    repo.replace_text(CONTRACT_PATH, "\r\n", "\n")
    assert find_loosenings_since("HEAD", repo.contract)[1] == ()


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        (CONTRACT_PATH, None, "did not exist at the base"),
        (CONTRACT_PATH, b"KEY = hunter2", "the contract at the base cannot be read"),
        (CONTRACT_PATH, b"\xff\xfe", "the contract at the base cannot be read"),
        ("soul-contract.lock", None, "the lock did not exist"),
        ("soul-contract.lock", b"<<<<", "the lock at the base cannot be read"),
    ],
)
def test_find_loosenings_reports_missing_or_unreadable_base_file(repo, name, content, expected_message):
    file = repo.root / name
    current_content = file.read_bytes()
    if content:
        file.write_bytes(content)
    else:
        file.unlink()
    commit_all(repo.root)
    file.write_bytes(current_content)
    (line,) = find_loosenings_since("main", repo.contract)[1]
    assert expected_message in line
    assert "hunter2" not in line


def test_check_base_names_cause_of_unreadable_revision(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    process = repo.run_cli("check", "--base", "main")
    assert (process.returncode, process.stdout) == (2, "")
    assert "not in a git repository" in process.stderr
    commit_all(repo.root)
    commit_all(repo.root)
    for revision in ("mian", "", "--all", "f" * 40):
        with pytest.raises(InputError, match="names no commit"):
            verify.check(repo.root / CONTRACT_PATH, base=revision)
    run_git(tmp_path, "clone", "--depth=1", repo.root.as_uri(), "shallow")
    with pytest.raises(InputError, match=r"shallow clone.*fetch-depth: 0"):
        verify.check(tmp_path / "shallow" / CONTRACT_PATH, base="HEAD~1")


def test_check_removes_artifact_after_smoke_run_and_reports_after_invalid_contract(repo):
    (repo.root / "out").mkdir()
    (repo.root / "out/soul").write_text("earlier")
    reports = [f"--report={name}=gate.{name}" for name in REPORT_FORMATS]
    process = repo.run_cli("check", "--smoke", "--out", "out", *reports)
    assert (process.returncode, process.stdout.splitlines()[-1]) == (0, "GATE PASS (smoke run: not for release)")
    assert not (repo.root / "out/soul").exists()
    assert len(list(repo.root.glob("gate.*"))) == len(REPORT_FORMATS)

    (repo.root / "summary").write_bytes((repo.root / "gate.markdown").read_bytes())
    (repo.root / "notes.md").write_text("## Notes")
    repo.append_text(CONTRACT_PATH, "[oops")
    protected_files = (SNAPSHOT_PATH, CONTRACT_PATH, "dist/soul.c", "notes.md", "summary")
    env = os.environ | {"GITHUB_STEP_SUMMARY": str(repo.root / "summary")}
    process = repo.run_cli("check", *reports, *(f"--report=json={name}" for name in protected_files), env=env)
    assert process.returncode == 2
    assert not list(repo.root.glob("gate.*"))
    assert all((repo.root / name).exists() for name in protected_files)


def test_check_keeps_store_and_log_of_failed_boot_and_passes_trace_id(repo):
    node_id = repo.read_snapshot_nodes()[0]["id"]
    repo.add_declarations("#include <stdlib.h>")
    repo.insert_at_boot('if (getenv("EG_DIAG_ID")) engram_forget(EL_STR(getenv("EG_DIAG_ID")));')
    process = repo.run_cli("check", "--trace", node_id, "--keep", "kept é", "--report=json=-")
    report = json.loads(process.stdout)
    assert process.returncode == 1
    assert {node["id"] for check in report["checks"] for finding in check["findings"] for node in finding["nodes"]} == {
        node_id
    }
    kept_directory = repo.root / report["kept"]
    assert kept_directory.stat().st_mode & 0o777 == 0o700
    boot_directory = next(kept_directory.glob("*-snapshot"))
    assert f'FORGET "{node_id}"' in (boot_directory / "output.log").read_text()
    assert verify.diff(boot_directory / "store-before.json", next(boot_directory.rglob("snapshot.json"))).lost


def test_version_option_prints_package_version(repo):
    assert repo.run_cli("--version").stdout == f"verify-soul-contract, version {__version__}\n"


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_check_colours_terminal_output_unless_no_color_is_set(repo, env, coloured):
    (repo.root / "soul-contract.lock").unlink()
    master_fd, slave_fd = pty.openpty()
    with os.fdopen(master_fd, "rb", buffering=0) as master, os.fdopen(slave_fd, "wb", buffering=0) as terminal:
        env = {"PATH": os.environ["PATH"], "TERM": "xterm"} | env
        subprocess.run([CLI_PATH], cwd=repo.root, stdout=terminal, stderr=subprocess.DEVNULL, env=env, timeout=60)
        terminal.write(b"\0")
        output = b""
        while not output.endswith(b"\0"):
            output += master.read(65536)
    assert b"GATE BLOCK" in output
    assert (b"\x1b[" in output) == coloured
