import shutil
import sysconfig

import pytest

from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH
from verify.onboard.doctor import can_run_gate, run_host_diagnostics
from verify.sandbox import bubblewrap, landlock


def run_diagnostics(repo):
    results = list(run_host_diagnostics(repo.root / CONTRACT_PATH))
    return can_run_gate(results), {result.name: result for result in results}


@pytest.mark.parametrize("with_contract", [True, False])
def test_doctor_succeeds_on_capable_host(repo, with_contract):
    if not with_contract:
        (repo.root / CONTRACT_PATH).unlink()
    process = repo.run_cli("doctor")
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"{'ok' if with_contract else 'skipped':<9}FORGET log" in process.stdout


@pytest.mark.parametrize(
    ("old_text", "new_text", "diagnostic_name"),
    [
        ("[build]", '[build]\ntoolchain = "no-such-cc"', "compiler"),
        ('"-O0"', '"-fno-such-flag"', "compiler"),
        ('"pthread"', '"no-such-library"', "libraries"),
    ],
)
def test_doctor_reports_invalid_build_settings_of_contract(repo, old_text, new_text, diagnostic_name):
    process = repo.replace_text(CONTRACT_PATH, old_text, new_text).run_cli("doctor")
    assert process.returncode == 3
    assert "no-such" in process.stdout.partition(f"failed   {diagnostic_name}")[2].partition("remedy: ")[0]
    assert "remedy: " in process.stdout


def test_doctor_reports_missing_python_header(repo, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    can_run, results = run_diagnostics(repo)
    assert not can_run
    assert "python3.15-dev" in results["Python.h"].remedy


def test_doctor_reports_runtime_without_forget_log(repo):
    can_run, results = run_diagnostics(repo.replace_text(f"{RUNTIME_PATH}/engram_store.c", "FORGET", "gone"))
    assert not can_run
    assert "fprintf" in results["FORGET log"].remedy


@pytest.mark.parametrize(
    ("stderr_text", "apparmor_value", "expected_remedy"),
    [
        ("bwrap: setting up uid map: Permission denied", "1", "apparmor_restrict_unprivileged_userns=0"),
        ("bwrap: No permissions to create new namespace", "0", "seccomp=unconfined"),
        ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", "1", "systempaths=unconfined"),
    ],
)
def test_doctor_gives_remedy_for_each_bubblewrap_error(
    repo, monkeypatch, tmp_path, stderr_text, apparmor_value, expected_remedy
):
    (tmp_path / "apparmor_setting").write_text(apparmor_value)
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\necho "{stderr_text}" >&2\nexit 1\n')
    (tmp_path / "bwrap").chmod(0o755)
    original_which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: original_which(tmp_path / name if name == "bwrap" else name))
    monkeypatch.setattr(bubblewrap, "_APPARMOR_SYSCTL_PATH", tmp_path / "apparmor_setting")
    monkeypatch.setattr(landlock, "_SYS_LANDLOCK_CREATE_RULESET", -1)
    can_run, results = run_diagnostics(repo)
    assert not can_run
    assert results["bubblewrap"].detail == stderr_text
    assert expected_remedy in results["bubblewrap"].remedy


def test_doctor_requires_only_one_sandbox(repo, monkeypatch):
    original_which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "bwrap" else original_which(name))
    can_run, results = run_diagnostics(repo)
    assert results["bubblewrap"].outcome == "failed"
    assert can_run == (results["landlock"].outcome == "ok")
