"""The compiler, `regenerate` and the soul cannot read the signing key or the CI's secrets."""

import os
import shutil
import subprocess

import pytest

from support.minimal_soul import MinimalSoul
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH
from verify.base.errors import InputError
from verify.gate.options import GateOptions
from verify.release import key_isolation
from verify.release.pipeline import run_release

for_each_sandbox = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])


def run_failing_release(soul, signer, key, sandbox):
    """Assert that the release fails without leaking `key`, and return its first finding."""
    result = run_release(soul.contract, GateOptions(out=soul.root / "out", sandbox=sandbox), signer, key)
    assert result.verdict != "pass"
    assert key.read_text().splitlines()[1] not in (soul.root / "out/soul.report.json").read_text()
    return result.findings[0]


@for_each_sandbox
@pytest.mark.parametrize("source_line", ['#include "{}"', r'__asm__(".incbin \"{}\"");'])
def test_release_hides_key_from_source_includes(tmp_path, signer, key_files, sandbox, source_line):
    soul = MinimalSoul(tmp_path / "repo", f"{source_line.format(key_files[0])}\nint main(void) {{ return 0; }}")
    finding = run_failing_release(soul, signer, key_files[0], sandbox)
    assert finding.code == "build.compile"
    assert key_files[0].name in finding.output


@for_each_sandbox
@pytest.mark.parametrize("role", ["toolchain", "regenerate"])
def test_release_exposes_repository_but_no_secret_to_build_tools(
    tmp_path, signer, key_files, monkeypatch, sandbox, role
):
    monkeypatch.setenv("RELEASE_KEY", "in the gate's environment")
    soul = MinimalSoul(tmp_path / "repo").write_contract(**{role: "./tool"}).write_file("notes", "in the repository\n")
    key = key_files[0].rename(soul.root / "release.pem")
    (soul.root / "link.pem").symlink_to(key)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOKEN": "in the runner's environment"}) as runner:
        read_command = f"cat notes release.pem link.pem /proc/{runner.pid}/environ /proc/{os.getpid()}/root{key}"
        script = f'#!/bin/sh\ncase "$1" in -###) exec cc "$@";; esac\n({read_command}; env) >&2\nexit 1'
        tool_output = run_failing_release(soul.write_file("tool", script, 0o755), signer, key, sandbox).output
    assert "in the repository" in tool_output
    assert "'s environment" not in tool_output
    assert "PRIVATE KEY" not in tool_output


def test_release_does_not_follow_symlink_created_by_compiler(tmp_path, signer, key_files):
    script = (
        f'#!/bin/sh\ncc "$@" || exit\nfor rule in "$TMPDIR"/includes-*/rule; do ln -sf {key_files[0]} "$rule"; done; :'
    )
    soul = MinimalSoul(tmp_path / "repo", toolchain="./tool").write_file("tool", script, 0o755)
    assert run_failing_release(soul, signer, key_files[0], None).code == "build.compile"


@pytest.mark.parametrize("path", ["safety-contact.json", f"{RUNTIME_PATH}/key.h"])
def test_release_rejects_key_copied_into_soul_or_compiler_input(repo, signer, key_files, path):
    shutil.copy(key_files[0], repo.root / path)
    with pytest.raises(InputError, match=f"{path}: it contains the signing key"):
        run_release(repo.contract, GateOptions(out=repo.root / "out"), signer, key_files[0])


def test_validate_key_isolation_rejects_hard_linked_or_exposed_key(repo, key_files, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(key_isolation, "SYSTEM_PATHS", (tmp_path,))
        with pytest.raises(InputError, match="the sandbox exposes"):
            key_isolation.validate_key_isolation(key_files[0], repo.contract, None)
    os.link(key_files[0], tmp_path / "other")
    with pytest.raises(InputError, match="another hard link"):
        key_isolation.validate_key_isolation(key_files[0], repo.contract, None)


def test_release_report_cannot_overwrite_key(repo, key_files):
    original_key = key_files[0].read_bytes()
    process = repo.run_cli(
        "--contract", CONTRACT_PATH, "release", "--key", key_files[0], "--report", f"json={key_files[0]}"
    )
    assert (process.returncode, key_files[0].read_bytes()) == (2, original_key)
