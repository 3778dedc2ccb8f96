import codecs
import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from support.paths import TOOLS_DIRECTORY
from support.release_builder import (
    ARTIFACT_SHA256,
    TIMEOUT_SECONDS,
    make_offline_environment,
    require_tool,
    write_keys,
    write_release,
)
from verify.base.errors import InputError, RefusedError
from verify.release.credentials import PASSPHRASE_VARIABLE, SECRET_VARIABLES
from verify.release.local_key import KeySigner
from verify.release.signers import create_signer, load_expected_signer
from verify.release.verification import VerificationPolicy, check_bundle, get_bundle_path, verify_release

KEY_GENERATORS = {
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate,
}


@pytest.mark.parametrize("key_type", KEY_GENERATORS)
def test_key_signer_bundle_passes_cosign_for_signed_artifact_only(key_type, tmp_path):
    cosign = TOOLS_DIRECTORY / "cosign" / "bin" / "cosign"
    require_tool(cosign.exists(), "cosign")
    private_file, public_file = write_keys(tmp_path / "key.pem", KEY_GENERATORS[key_type]())
    artifact = write_release(tmp_path / "out", create_signer(private_file))
    # Given a trusted root, cosign does not fetch the public one.
    root = tmp_path / "root.json"
    root.write_text('{"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}')

    def run_cosign(file):
        command = [cosign, "verify-blob-attestation", "--key", public_file, "--bundle", get_bundle_path(artifact)]
        command += ["--trusted-root", root, "--insecure-ignore-tlog", "--type", "slsaprovenance1", file]
        environment = {"HOME": str(tmp_path), "TUF_MIRROR": (tmp_path / "no-mirror").as_uri()}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    process = run_cosign(artifact)
    assert process.returncode == 0, process.stderr
    assert "Verified OK" in process.stderr + process.stdout
    assert run_cosign(artifact.with_name("soul.debug")).returncode != 0


@pytest.mark.parametrize("key_type", KEY_GENERATORS)
def test_key_signer_loads_encrypted_key_with_crlf_and_bom(key_type, tmp_path, monkeypatch):
    private_file, public_file = write_keys(
        tmp_path / "key.pem", KEY_GENERATORS[key_type](), "cl\u00e9 secr\u00e8te".encode()
    )
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "cl\u00e9 secr\u00e8te")
    for file in (private_file, public_file):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    artifact = write_release(tmp_path / "out", create_signer(private_file))
    get_bundle_path(artifact).write_bytes(codecs.BOM_UTF8 + get_bundle_path(artifact).read_bytes() + b"\r\n")
    release = verify_release(artifact, VerificationPolicy(load_expected_signer(public_file)))
    assert [file.name for file in release.statement.predicate.run_details.byproducts] == ["soul.cdx.json", "soul.debug"]


def test_create_signer_prompts_for_passphrase_on_terminal(tmp_path):
    private_file, public_file = write_keys(tmp_path / "key.pem", KEY_GENERATORS["ed25519"](), b"typed")
    script = (
        "import pathlib, sys; from verify.release.signers import create_signer;"
        "print(create_signer(pathlib.Path(sys.argv[1])).expected_signer.name, 'sigstore' in sys.modules)"
    )
    pty_master, pty_slave = pty.openpty()
    pipes = {"stdin": pty_slave, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", script, private_file]
    with subprocess.Popen(command, env=make_offline_environment(), start_new_session=True, **pipes) as child:
        prompt = child.stderr.read(len("Passphrase"))
        os.write(pty_master, b"typed\n")
        output, _ = child.communicate(timeout=TIMEOUT_SECONDS)
    os.close(pty_master)
    os.close(pty_slave)
    assert prompt == b"Passphrase"
    assert output.decode() == f"{load_expected_signer(public_file).name} False\n"


@pytest.mark.parametrize(("passphrase", "message"), [("wrong", "wrong passphrase"), ("", f"set {PASSPHRASE_VARIABLE}")])
def test_create_signer_rejects_wrong_or_missing_passphrase(passphrase, message, tmp_path, monkeypatch):
    private_file, _ = write_keys(tmp_path / "key.pem", KEY_GENERATORS["P-256"](), b"right")
    monkeypatch.setenv(PASSPHRASE_VARIABLE, passphrase)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(InputError, match=f"key.pem: .*{message}"):
        create_signer(private_file)


@pytest.mark.parametrize("key_type", ["RSA", "secp384r1"])
def test_key_loaders_name_unsupported_key_type(key_type, tmp_path):
    key = rsa.generate_private_key(65537, 1024) if key_type == "RSA" else ec.generate_private_key(ec.SECP384R1())
    for load_key, file in zip(
        (create_signer, load_expected_signer), write_keys(tmp_path / "key.pem", key), strict=True
    ):
        with pytest.raises(InputError, match=f"type is {key_type}; use a P-256 or an ed25519 key"):
            load_key(file)


def test_key_loaders_explain_wrong_file_type(key_files, tmp_path):
    private_file, public_file = key_files
    invalid_file = tmp_path / "junk"
    invalid_file.write_bytes(b"\xff\x00")
    for load_key, file, message in (
        (create_signer, public_file, "this is a public key"),
        (create_signer, invalid_file, "not a PEM private key"),
        (create_signer, tmp_path / "none", "cannot read"),
        (load_expected_signer, private_file, "this is a private key"),
        (load_expected_signer, invalid_file, "not a PEM public key"),
    ):
        with pytest.raises(InputError, match=f"{file.name}: {message}"):
            load_key(file)


def test_create_signer_removes_secrets_from_child_environment(key_files, monkeypatch):
    for name in SECRET_VARIABLES:
        monkeypatch.setenv(name, "secret-value")
    assert b"secret-value" in subprocess.check_output(["env"], timeout=TIMEOUT_SECONDS)
    create_signer(key_files[0])
    assert b"secret-value" not in subprocess.check_output(["env"], timeout=TIMEOUT_SECONDS)


def test_attest_artifact_discards_signature_that_does_not_verify(signer, tmp_path):
    mismatched_signer = SimpleNamespace(
        expected_signer=signer.expected_signer, sign_statement=KeySigner(KEY_GENERATORS["P-256"]()).sign_statement
    )
    with pytest.raises(RefusedError, match="does not verify"):
        write_release(tmp_path / "out", mismatched_signer)
    assert not list((tmp_path / "out").glob("*.json"))


def test_check_bundle_rejects_corrupt_bundle_or_returns_same_statement(tmp_path):
    signer = KeySigner(ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32)))
    bundle = get_bundle_path(write_release(tmp_path, signer)).read_bytes()
    policy = VerificationPolicy(signer.expected_signer)
    original_statement = check_bundle(bundle, ARTIFACT_SHA256, policy)

    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.integers(0, len(bundle)), st.integers(0, 8), st.binary(max_size=4))
    def check_corrupt_bundle(start, length, replacement):
        try:
            statement = check_bundle(bundle[:start] + replacement + bundle[start + length :], ARTIFACT_SHA256, policy)
        except RefusedError:
            return
        assert statement == original_statement

    check_corrupt_bundle()
