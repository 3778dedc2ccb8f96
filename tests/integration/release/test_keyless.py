"""Keyless signing with mock Fulcio and Rekor services on loopback. Every signer uses their trust config."""

import json
import os
import threading
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from sigstore.oidc import IdentityToken

from support import release_builder
from support.mock_sigstore import IDENTITY, ISSUER, make_identity_options, make_identity_token
from support.release_builder import assert_nothing_published, rewrite_statement, run_offline_cli, write_release
from verify.base.errors import InputError, RefusedError
from verify.release.credentials import ID_TOKEN_VARIABLE
from verify.release.signers import create_signer, load_expected_signer
from verify.release.verification import VerificationPolicy, get_bundle_path, verify_release


@pytest.fixture
def keyless_signer(trust_config, monkeypatch):
    monkeypatch.setenv(ID_TOKEN_VARIABLE, make_identity_token() + "\n")
    return create_signer(None, trust_config)


@pytest.fixture
def keyless_artifact(keyless_signer, tmp_path):
    return write_release(tmp_path / "keyless", keyless_signer)


def verify_keyless_release(artifact, trust_config, issuer=ISSUER):
    return verify_release(artifact, VerificationPolicy(load_expected_signer(None, IDENTITY, issuer, trust_config)))


def test_publish_accepts_keyless_release_offline_with_read_only_home(keyless_artifact, trust_config, tmp_path):
    home_directory = tmp_path / "home"
    published_file = tmp_path / "published_file"
    home_directory.mkdir(0o500)
    process = run_offline_cli(
        "publish",
        keyless_artifact,
        *make_identity_options(trust_config),
        "--",
        "cp",
        "{artifact}",
        published_file,
        HOME=str(home_directory),
    )
    assert process.returncode == 0, process.stderr
    assert published_file.read_bytes() == release_builder.ARTIFACT_BYTES
    assert not list(home_directory.iterdir())
    assert ID_TOKEN_VARIABLE not in os.environ


def test_keyless_verification_accepts_bare_trusted_root(keyless_artifact, trust_config, tmp_path):
    root = tmp_path / "root.json"
    root.write_text(json.dumps(json.loads(trust_config.read_text())["trustedRoot"]), encoding="utf-8-sig")
    assert verify_keyless_release(keyless_artifact, root).signer == f"{IDENTITY} (issuer {ISSUER})"


def test_bundled_public_root_loads_offline_and_rejects_mock_certificate(keyless_artifact):
    assert_nothing_published(keyless_artifact, ["--identity", IDENTITY, "--issuer", ISSUER], "untrusted certificate")


def test_keyless_verification_rejects_other_identity_or_issuer(keyless_artifact, trust_config):
    assert_nothing_published(
        keyless_artifact, make_identity_options(trust_config, IDENTITY[:-1]), f"another signer: signed by {IDENTITY}"
    )
    with pytest.raises(RefusedError, match="another signer"):
        verify_keyless_release(keyless_artifact, trust_config, "https://other.example")


def test_keyless_verification_accepts_url_safe_unpadded_envelope(keyless_signer, trust_config, tmp_path):
    artifact = write_release(
        tmp_path / "url-safe",
        keyless_signer,
        result=release_builder.make_gate_result(scope=(release_builder.BASE64_SYMBOLS_TEXT,)),
    )
    release_builder.reencode_envelope(get_bundle_path(artifact), altchars=b"-_", padded=False)
    assert verify_keyless_release(artifact, trust_config).artifact == release_builder.ARTIFACT_BYTES


def test_keyless_verification_rejects_altered_payload(keyless_artifact, trust_config):
    rewrite_statement(get_bundle_path(keyless_artifact), release_builder.COMMIT, "2" * 40)
    assert_nothing_published(keyless_artifact, make_identity_options(trust_config), "altered payload")


def test_keyless_verification_rejects_modified_artifact(keyless_artifact, trust_config):
    keyless_artifact.write_bytes(b"other")
    with pytest.raises(RefusedError, match="other bytes"):
        verify_keyless_release(keyless_artifact, trust_config)


def test_keyless_verification_requires_valid_log_entry(keyless_artifact, trust_config):
    bundle = json.loads(get_bundle_path(keyless_artifact).read_text())
    entry = bundle["verificationMaterial"]["tlogEntries"][0]
    altered_entry = entry | {"integratedTime": str(int(entry["integratedTime"]) + 1)}
    for entries, message in (([], "damaged bundle"), ([altered_entry], "untrusted certificate or log entry")):
        bundle["verificationMaterial"]["tlogEntries"] = entries
        get_bundle_path(keyless_artifact).write_text(json.dumps(bundle))
        with pytest.raises(RefusedError, match=message):
            verify_keyless_release(keyless_artifact, trust_config)


def test_verify_release_rejects_other_signer_type(keyless_artifact, signed_artifact, signer, trust_config):
    with pytest.raises(RefusedError, match="another signer: it is signed keyless"):
        verify_release(keyless_artifact, VerificationPolicy(signer.expected_signer))
    with pytest.raises(RefusedError, match="another signer: it is signed with a key"):
        verify_keyless_release(signed_artifact, trust_config)


def test_keyless_signer_uses_initial_certificate_after_token_expires(
    keyless_signer, trust_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(IdentityToken, "in_validity_period", lambda _: False)
    assert (
        verify_keyless_release(write_release(tmp_path / "in time", keyless_signer), trust_config).artifact
        == release_builder.ARTIFACT_BYTES
    )
    clock_one_hour_later = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(hours=1))
    monkeypatch.setattr("sigstore.sign.datetime", clock_one_hour_later)
    with pytest.raises(InputError, match="expired during the gate"):
        write_release(tmp_path / "too late", keyless_signer)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("UNRELATED", "1", "no identity to sign with: give --key"),
        ("GITHUB_ACTIONS", "true", "id-token: write"),
        ("GITLAB_CI", "true", "id_tokens"),
        (ID_TOKEN_VARIABLE, "not-a-token", "cannot be used"),
        (ID_TOKEN_VARIABLE, {"exp": 1}, "expired"),
        (ID_TOKEN_VARIABLE, {"aud": "other"}, "Audience"),
    ],
)
def test_create_signer_rejects_missing_or_invalid_identity(variable, value, message, trust_config, monkeypatch):
    monkeypatch.setenv(variable, make_identity_token(**value) if isinstance(value, dict) else value)
    with pytest.raises(InputError, match=message):
        create_signer(None, trust_config)


def test_create_signer_rejects_misconfigured_instance(trust_config, tmp_path, monkeypatch):
    config = json.loads(trust_config.read_text())
    config["trustedRoot"]["ctlogs"] = config["trustedRoot"]["tlogs"]
    (tmp_path / "wrong.json").write_text(json.dumps(config))
    monkeypatch.setenv(ID_TOKEN_VARIABLE, make_identity_token())
    with pytest.raises(InputError, match="no signing certificate"):
        create_signer(None, tmp_path / "wrong.json")


@pytest.mark.parametrize("text", ["", "{}", "7", '{"trustedRoot": []}'])
def test_trust_config_error_names_invalid_file(text, tmp_path, monkeypatch):
    file = tmp_path / "bad.json"
    file.write_text(text)
    monkeypatch.setenv(ID_TOKEN_VARIABLE, make_identity_token())
    for load_config in (lambda: create_signer(None, file), lambda: load_expected_signer(None, IDENTITY, ISSUER, file)):
        with pytest.raises(InputError, match=r"bad\.json: not a Sigstore trust config"):
            load_config()


def test_keyless_signer_requests_new_github_token_at_signing(trust_config, tmp_path, monkeypatch):
    token_requests = []

    class TokenHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            token_requests.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"value": make_identity_token()}).encode())

    with HTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GITHUB_ACTIONS", "true")
        monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_URL", f"http://127.0.0.1:{server.server_port}/token?v=2")
        monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "secret-token")
        signer = create_signer(None, trust_config)
        assert "ACTIONS_ID_TOKEN_REQUEST_TOKEN" not in os.environ
        artifact = write_release(tmp_path / "out", signer)
        server.shutdown()
    assert token_requests == [("/token?v=2&audience=sigstore", "Bearer secret-token")] * 2
    assert verify_keyless_release(artifact, trust_config).artifact == release_builder.ARTIFACT_BYTES


@pytest.mark.parametrize(("variable", "program"), [("BUILDKITE", "buildkite-agent"), ("CIRCLECI", "circleci")])
def test_keyless_signer_passes_access_token_to_ci_agent(variable, program, trust_config, tmp_path, monkeypatch):
    agent = tmp_path / program
    agent.write_text(f'#!/bin/sh\n[ "$BUILDKITE_AGENT_ACCESS_TOKEN" = secret-token ] && echo {make_identity_token()}\n')
    agent.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(variable, "true")
    monkeypatch.setenv("BUILDKITE_AGENT_ACCESS_TOKEN", "secret-token")
    artifact = write_release(tmp_path / "out", create_signer(None, trust_config))
    assert verify_keyless_release(artifact, trust_config).artifact == release_builder.ARTIFACT_BYTES
    with pytest.raises(InputError, match=f"{program} returned no identity token"):
        create_signer(None, trust_config)
