"""The release pipeline, without the deep trials: test_documented_commands.py runs those."""

import json
import signal
import subprocess
import time

import msgspec
import pytest

from support import release_builder
from support.mock_sigstore import IDENTITY, make_identity_options, make_identity_token
from support.release_gate import (
    gate_without_deep_trials,  # noqa: F401
    run_release,
)
from support.soul_repo import CLI_PATH, CONTRACT_PATH, get_finding_codes
from verify.base.errors import RefusedError
from verify.gate.options import GateOptions
from verify.gate.outputs import BENCHMARK_MARKER_FILE_NAME, MISMATCH_FILE_NAMES
from verify.release import pipeline
from verify.release.credentials import ID_TOKEN_VARIABLE
from verify.release.signers import create_signer


def install_compiler_wrapper(repo, script):
    (repo.root / "wrapper").write_text(f"#!/bin/sh\n{script}\n")
    (repo.root / "wrapper").chmod(0o755)
    return repo.replace_text(CONTRACT_PATH, "[build]", '[build]\ntoolchain = "./wrapper"')


def list_output_files(repo):
    return sorted(file.name for file in repo.root.glob("out/*"))


def test_release_reports_untracked_source_in_output_directory_as_dirty(repo, signer, key_files):
    git_command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "--", ".", ":!dist"], ["commit", "-qm", "No source"]):
        subprocess.run([*git_command, *arguments], cwd=repo.root, check=True)
    warnings = []
    result = pipeline.run_release(
        repo.contract, GateOptions(out=repo.root / "dist"), signer, key_files[0], warn=warnings.append
    )
    assert result.scope[-2].startswith("The tree is dirty")
    assert result.scope[-1] == f"No upgrade or rollback was tried: no earlier tag has a {CONTRACT_PATH}."
    assert warnings == [f"{result.scope[-2]} Not committed: dist/soul.c.", result.scope[-1]]
    assert "dirty tree" in repo.run_cli("verify-release", "dist/soul", "--key", key_files[1], "--commit", "HEAD").stderr


def test_release_signs_keyless_under_landlock(repo, trust_config, monkeypatch):
    monkeypatch.setenv(ID_TOKEN_VARIABLE, make_identity_token())
    assert run_release(repo, create_signer(None, trust_config), None, sandbox="landlock").verdict == "pass"
    process = release_builder.run_offline_cli(
        "rebuild", repo.root / "out/soul", *make_identity_options(trust_config), cwd=repo.root
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert IDENTITY in process.stdout


def test_release_blocks_build_that_depends_on_environment(repo, signer, key_files):
    repo.add_declarations("const char *build_environment = BUILD_ENVIRONMENT;")
    install_compiler_wrapper(repo, r'exec cc "-DBUILD_ENVIRONMENT=\"<$PWD|$TZ|$LC_ALL|$(umask)|$(nproc)>\"" "$@"')
    result = run_release(repo, signer, key_files[0])
    assert (result.verdict, get_finding_codes(result), result.artifact) == ("block", {"release.not_reproducible"}, None)
    assert ".rodata" in result.findings[0].names
    assert list_output_files(repo) == [*MISMATCH_FILE_NAMES, "soul.report.json"]
    assert json.loads((repo.root / "out/soul.report.json").read_bytes())["verdict"] == "block"
    gated_executable, rebuilt_executable = ((repo.root / "out" / name).read_bytes() for name in MISMATCH_FILE_NAMES)
    assert f"<{repo.root}|UTC|C|0022|".encode() in gated_executable
    assert b"|<+1345>-13:45|C.UTF-8|0077|1>" in rebuilt_executable
    assert f"<{repo.root}|".encode() not in rebuilt_executable


def test_release_does_not_sign_blocked_soul(repo, signer, key_files):
    result = run_release(repo.insert_at_boot("no_such_builtin();"), signer, key_files[0])
    assert get_finding_codes(result) == {"builtin.missing"}
    assert list_output_files(repo) == ["soul.report.json"]


def test_release_removes_outputs_after_write_failure(repo, signer, key_files, monkeypatch):
    def interrupt_artifact_write(path, data, **options):
        if path == repo.root / "out/soul":
            assert "soul.sigstore.json" in list_output_files(repo)
            raise KeyboardInterrupt
        original_write(path, data, **options)

    original_write = pipeline.write_atomically
    monkeypatch.setattr(pipeline, "write_atomically", interrupt_artifact_write)
    with pytest.raises(KeyboardInterrupt):
        run_release(repo, signer, key_files[0])
    assert list_output_files(repo) == []


def test_release_removes_current_and_previous_outputs_on_sigterm(repo, key_files, signer, tmp_path):
    release_builder.write_release(repo.root / "out", signer)
    install_compiler_wrapper(repo, 'touch "$TMPDIR/compiling"; exec sleep 100')
    (tmp_path / "tmp").mkdir()
    environment = {"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen([CLI_PATH, "release", "--key", key_files[0]], cwd=repo.root, env=environment) as process:
        while process.poll() is None and not any(tmp_path.glob("tmp/*/*/compiling")):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list_output_files(repo)) == (130, [])


def test_release_rejects_modified_contract_and_benchmark_directory(repo, signer, key_files):
    contract = repo.contract
    modified_contract = msgspec.structs.replace(
        contract, build=msgspec.structs.replace(contract.build, cflags=("-DABLATED",))
    )
    with pytest.raises(RefusedError, match="as this file states it"):
        pipeline.run_release(modified_contract, GateOptions(out=repo.root / "out"), signer, key_files[0])
    (repo.root / BENCHMARK_MARKER_FILE_NAME).touch()
    with pytest.raises(RefusedError, match="benchmark-only"):
        run_release(repo, signer, key_files[0])
    assert list_output_files(repo) == []
