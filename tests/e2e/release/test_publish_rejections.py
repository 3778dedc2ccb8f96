"""Each rejection by the installed CLI has its own message and exit code, and does not run the publish command."""

import os

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from support import release_builder
from support.release_builder import (
    COMMIT,
    CONTRACT_BYTES,
    assert_nothing_published,
    rewrite_statement,
    run_offline_cli,
    write_release,
)
from verify.base.errors import RefusedError
from verify.base.git import SourceState
from verify.release import bundle as dsse
from verify.release.verification import MAX_BUNDLE_BYTES, VerificationPolicy, get_bundle_path, verify_release


@pytest.fixture
def key_options(key_files):
    return ["--key", key_files[1]]


@pytest.mark.parametrize("mode", [0o700, 0o500], ids=["empty home", "read-only home"])
def test_verify_release_passes_offline_without_writing_to_home(mode, signed_artifact, key_options, tmp_path):
    home_directory = tmp_path / "home"
    contract = tmp_path / "contract.toml"
    home_directory.mkdir(mode)
    contract.write_bytes(b"\xef\xbb\xbf" + CONTRACT_BYTES.replace(b"\n", b"\r\n"))
    process = run_offline_cli(
        "verify-release",
        signed_artifact,
        *key_options,
        "--commit",
        COMMIT,
        "--contract",
        contract,
        HOME=str(home_directory),
    )
    assert process.returncode == 0, process.stderr
    for expected_text in (
        release_builder.ARTIFACT_SHA256,
        COMMIT,
        "audit.search_then_delete session_end",
        "known, until 2099-01-01",
    ):
        assert expected_text in process.stdout
    assert not list(home_directory.iterdir())


def test_publish_rejects_modified_artifact(signed_artifact, key_options):
    signed_artifact.write_bytes(release_builder.ARTIFACT_BYTES + b"\0")
    assert_nothing_published(signed_artifact, key_options, "other bytes")
    process = run_offline_cli("verify-release", signed_artifact, *key_options)
    assert (process.returncode, process.stdout) == (1, "")
    assert "other bytes" in process.stderr


def test_publish_rejects_companion_as_artifact(signed_artifact, key_options):
    signed_artifact.with_name("soul.debug").replace(signed_artifact)
    assert_nothing_published(signed_artifact, key_options, "other bytes")


def test_publish_rejects_other_signer(signed_artifact, tmp_path):
    _, other_key = release_builder.write_keys(tmp_path / "other.pem", ec.generate_private_key(ec.SECP256R1()))
    assert_nothing_published(signed_artifact, ["--key", other_key], "another signer")


def test_publish_rejects_altered_payload(signed_artifact, key_options):
    rewrite_statement(get_bundle_path(signed_artifact), COMMIT, "2" * 40)
    assert_nothing_published(signed_artifact, key_options, "altered payload")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("https://slsa.dev/provenance/v1", "https://cyclonedx.org/bom", "another predicate type"),
        ('"verdict":"pass"', '"verdict":"block"', "the verdict is not a pass: it is 'block'"),
        ('"verdict":"pass"', '"verdict":"inconclusive"', "the verdict is not a pass: it is 'inconclusive'"),
    ],
)
def test_publish_rejects_validly_signed_statement_of_other_type_or_verdict(
    old, new, message, signed_artifact, signer, key_options
):
    rewrite_statement(get_bundle_path(signed_artifact), old, new, signer)
    assert_nothing_published(signed_artifact, key_options, message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Statement/v1", "Statement/v0.1", "another statement type"),
        ("urn:verify-soul-contract:release", "urn:another-builder", "another build type"),
        ('"format":1', '"format":2', "another statement format"),
        ('"smoke":false', '"smoke":true', "smoke run"),
        ('"deep":true', '"deep":false', "without --deep"),
        ('"kind":"whole"', '"kind":"split"', "split build"),
        ('"rebuiltSha256":"', '"rebuiltSha256":"0', "the rebuild gave"),
        ('"verdict":"pass",', "", "malformed statement"),
        ('{"_type"', "not JSON", "malformed statement"),
    ],
)
def test_verify_release_validates_signed_statement_again(old, new, message, signed_artifact, signer):
    rewrite_statement(get_bundle_path(signed_artifact), old, new, signer)
    with pytest.raises(RefusedError, match=message):
        verify_release(signed_artifact, VerificationPolicy(signer.expected_signer))


def test_verify_release_rejects_other_payload_type(signed_artifact, signer, monkeypatch):
    monkeypatch.setattr(dsse, "PAYLOAD_TYPE", "text/plain")
    rewrite_statement(get_bundle_path(signed_artifact), "pass", "pass", signer)
    with pytest.raises(RefusedError, match="another payload type"):
        verify_release(signed_artifact, VerificationPolicy(signer.expected_signer))


def test_publish_rejects_missing_bundle(signed_artifact, key_options):
    get_bundle_path(signed_artifact).unlink()
    assert_nothing_published(signed_artifact, key_options, "missing bundle")


@pytest.mark.parametrize("size", [0, 100, MAX_BUNDLE_BYTES + 1])
def test_publish_rejects_damaged_bundle(size, signed_artifact, key_options):
    os.truncate(get_bundle_path(signed_artifact), size)
    assert_nothing_published(signed_artifact, key_options, "damaged bundle")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SourceState("2" * 40, False), "another commit"),
        (SourceState(COMMIT, True), "dirty tree"),
        (SourceState(None, None, "not in a git repository"), "no commit"),
    ],
)
def test_publish_rejects_other_dirty_or_missing_commit(source, message, tmp_path, signer, key_options):
    assert_nothing_published(
        write_release(tmp_path / "out", signer, source), [*key_options, "--commit", COMMIT], message
    )


def test_publish_rejects_other_contract(signed_artifact, key_options, tmp_path):
    other_contract = tmp_path / "soul-contract.toml"
    signed_contract = tmp_path / "same.toml"
    other_contract.write_bytes(CONTRACT_BYTES + b"[[forget]]\n")
    signed_contract.write_bytes(CONTRACT_BYTES)
    assert_nothing_published(signed_artifact, [*key_options, "--contract", other_contract], "another contract")
    global_options = ["--contract", other_contract.name]
    assert_nothing_published(
        signed_artifact,
        [*key_options, "--contract", signed_contract],
        "another contract",
        global_options=global_options,
    )
    assert run_offline_cli("verify-release", signed_artifact, *key_options, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("options", [[], ["--identity", "me"], ["--identity", "me", "--issuer", ""]])
def test_publish_requires_expected_signer(options, signed_artifact):
    assert_nothing_published(signed_artifact, options, "no expected signer", exit_code=2)


@pytest.mark.parametrize(
    ("option", "message"), [("--commit", "names no commit"), ("--contract", "cannot read"), ("--identity", "cannot go")]
)
def test_publish_rejects_empty_option_value(option, message, signed_artifact, key_options):
    assert_nothing_published(signed_artifact, [*key_options, option, ""], message, exit_code=2)
