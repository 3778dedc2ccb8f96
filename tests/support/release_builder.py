"""Builders for gate results, keys and signed releases, and helpers that run the installed CLI offline."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from support.paths import OFFLINE_SITE_DIRECTORY
from verify.base.files import compute_sha256
from verify.base.git import SourceState
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import (
    BuildRecord,
    Finding,
    Inputs,
    Location,
    Loss,
    Result,
    SandboxRecord,
    build_check,
    compute_verdict,
)
from verify.release.attest import attest_artifact

CLI_PATH = Path(sys.executable).with_name("verify-soul-contract")
TIMEOUT_SECONDS = 120

ARTIFACT_BYTES = b"\x7fELF the bytes that were booted"
ARTIFACT_SHA256 = compute_sha256(ARTIFACT_BYTES)
CONTRACT_BYTES = '# caf\u00e9\n[soul]\nsource = "dist/soul.c"\n'.encode()
COMMIT = "1" * 40
CLEAN_SOURCE_STATE = SourceState(COMMIT, False)
BASE64_SYMBOLS_TEXT = "???>>>"  # its base64 has both `/` and `+`, at any offset
PRIVATE_TEXT = "a private memory"
HAZARD_FINDING = Finding(
    "audit.search_then_delete",
    f"deletes {PRIVATE_TEXT}",
    "Compare the key.",
    hazard=True,
    nodes=(Loss("n1", "deleted", PRIVATE_TEXT, "Memory", ("tap",), content=PRIVATE_TEXT),),
    functions=("session_end",),
    locations=(Location("dist/soul.c", 12),),
    output=PRIVATE_TEXT,
)
ACCEPTED_FINDING = Finding("boot.leak", "leaks", "Free it.", accepted="known, until 2099-01-01", functions=("main",))
BUILD_RECORD = BuildRecord(
    "whole", "release", ARTIFACT_SHA256, "gcc 12", "ld 2.40", ("-O2",), ("libm.so.6", "libc.so.6"), "2.34", 2, 2
)
INPUTS = Inputs(
    "soul-contract.toml",
    compute_sha256(CONTRACT_BYTES),
    "dist/soul.c",
    "v1.0.0-20260501",
    compute_sha256(b"source"),
    compute_sha256(b"lock"),
    compute_sha256(b"snapshot"),
    {"el_runtime.h": compute_sha256(b"h"), "el_runtime.c": compute_sha256(b"c")},
)


def make_gate_result(findings=(HAZARD_FINDING, ACCEPTED_FINDING), **overrides):
    checks = (
        build_check("forgets", "no memory lost", [Coverage.create_complete("store", "all", 3, "test")], findings),
    )
    fields = {
        "verdict": compute_verdict(checks),
        "tool_version": "0.1.0",
        "started": "2026-05-01T00:00:00Z",
        "seconds": 1.5,
        "deep": True,
        "inputs": INPUTS,
        "build": BUILD_RECORD,
        "sandbox": SandboxRecord("bubblewrap"),
        "checks": checks,
    }
    return Result(**fields | overrides).attach_seal()


def write_release(directory, signer, source=CLEAN_SOURCE_STATE, result=None):
    directory.mkdir(exist_ok=True)
    artifact = directory / "soul"
    debug_file = directory / "soul.debug"
    artifact.write_bytes(ARTIFACT_BYTES)
    debug_file.write_bytes(b"symbols")
    attest_artifact(
        result or make_gate_result(),
        artifact,
        signer,
        source=source,
        rebuilt_sha256=ARTIFACT_SHA256,
        companions=[debug_file],
    )
    return artifact


def write_keys(file, key, passphrase=None):
    """Write `key` to `file` and its public key next to it, and return both paths."""
    encryption = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    pem = serialization.Encoding.PEM
    public_file = file.with_suffix(".pub")
    file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    public_file.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return file, public_file


def rewrite_statement(bundle_file, old, new, signer=None):
    """Replace `old` with `new` in the payload. Sign it again with `signer`, or else keep the old signature."""
    bundle = json.loads(bundle_file.read_bytes())
    payload = base64.b64decode(bundle["dsseEnvelope"]["payload"])
    assert old.encode() in payload
    payload = payload.replace(old.encode(), new.encode())
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload).decode()
    bundle_file.write_bytes(signer.sign_statement(payload) if signer else json.dumps(bundle).encode())


def reencode_envelope(bundle_file, **options):
    """Encode the payload and the signature again, passing `options` to `base64.b64encode`."""
    bundle = json.loads(bundle_file.read_bytes())
    envelope = bundle["dsseEnvelope"]
    for container, key in ((envelope, "payload"), (envelope["signatures"][0], "sig")):
        container[key] = base64.b64encode(base64.b64decode(container[key]), **options).decode()
    bundle_file.write_text(json.dumps(bundle))


def make_offline_environment(**variables):
    return {"PATH": os.environ["PATH"], "PYTHONPATH": str(OFFLINE_SITE_DIRECTORY), "HOME": "/nonexistent", **variables}


def run_offline_cli(*arguments, cwd=None, **variables):
    """Run the installed CLI with no network and no home directory."""
    environment = make_offline_environment(**variables)
    return subprocess.run(
        [CLI_PATH, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def assert_nothing_published(artifact, options, message, exit_code=1, global_options=()):
    marker_file = artifact.parent / "published"
    process = run_offline_cli(
        *global_options,
        "publish",
        artifact,
        *options,
        "--",
        "cp",
        "{artifact}",
        marker_file,
        cwd=artifact.parent.parent,
    )
    assert (process.returncode, process.stdout) == (exit_code, ""), process.stderr
    assert message in process.stderr
    assert not marker_file.exists()
    return process.stderr


def require_tool(is_installed, tool_name):
    """Skip the test unless `is_installed`. In CI, fail it instead."""
    if is_installed:
        return
    message = f"{tool_name} is missing; run scripts/test-tools"
    if os.environ.get("CI") and not os.environ.get("TEST_TOOLS_MAY_BE_MISSING"):
        pytest.fail(message)
    pytest.skip(message)
