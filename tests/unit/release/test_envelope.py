"""The encodings that DSSE and in-toto allow or require."""

import json

import pytest

from support import release_builder
from verify.base.errors import RefusedError
from verify.release.verification import VerificationPolicy, get_bundle_path, verify_release


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("altchars", [b"+/", b"-_"])
@pytest.mark.parametrize("suffix", ["", ".", ".."])
def test_verify_release_accepts_each_base64_variant(tmp_path, signer, suffix, altchars, padded):
    result = release_builder.make_gate_result(scope=(release_builder.BASE64_SYMBOLS_TEXT + suffix,))
    artifact = release_builder.write_release(tmp_path / "out", signer, result=result)
    release_builder.reencode_envelope(get_bundle_path(artifact), altchars=altchars, padded=padded)
    assert set(altchars.decode()) <= set(json.loads(get_bundle_path(artifact).read_text())["dsseEnvelope"]["payload"])
    statement = verify_release(artifact, VerificationPolicy(signer.expected_signer)).statement
    assert statement.internal_parameters.gate.scope == result.scope


def test_verify_release_rejects_altered_url_safe_payload(signed_artifact, signer):
    release_builder.rewrite_statement(get_bundle_path(signed_artifact), release_builder.COMMIT, "2" * 40)
    release_builder.reencode_envelope(get_bundle_path(signed_artifact), altchars=b"-_", padded=False)
    with pytest.raises(RefusedError, match="altered payload"):
        verify_release(signed_artifact, VerificationPolicy(signer.expected_signer))


def test_verify_release_rejects_character_outside_both_base64_alphabets(signed_artifact, signer):
    bundle_file = get_bundle_path(signed_artifact)
    bundle_file.write_text(bundle_file.read_text().replace('"payload":"', '"payload":"!!!!'))
    with pytest.raises(RefusedError, match="damaged bundle"):
        verify_release(signed_artifact, VerificationPolicy(signer.expected_signer))


@pytest.mark.parametrize("started", ["2026-05-01T12:00:00+00:00", "2026-05-01T14:00:00+02:00"])
def test_statement_timestamp_is_utc_with_z_suffix(tmp_path, signer, started):
    artifact = release_builder.write_release(
        tmp_path / "out", signer, result=release_builder.make_gate_result(started=started)
    )
    statement = verify_release(artifact, VerificationPolicy(signer.expected_signer)).statement
    assert statement.predicate.run_details.metadata.started_on == "2026-05-01T12:00:00Z"


def test_verify_release_accepts_signed_timestamp_with_offset(signed_artifact, signer):
    release_builder.rewrite_statement(get_bundle_path(signed_artifact), "T00:00:00Z", "T00:00:00+00:00", signer)
    statement = verify_release(signed_artifact, VerificationPolicy(signer.expected_signer)).statement
    assert statement.predicate.run_details.metadata.started_on == "2026-05-01T00:00:00+00:00"
