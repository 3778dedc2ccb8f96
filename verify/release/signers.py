"""Create a signer or an expected signer from the user's options. sigstore is imported only for keyless signing."""

from pathlib import Path

from verify.base.errors import InputError
from verify.release.credentials import PASSPHRASE_VARIABLE, pop_environment_secrets
from verify.release.interface import ExpectedSigner, Signer
lazy from verify.release.keyless import ExpectedIdentity, KeylessSigner
lazy from verify.release.local_key import load_expected_key, load_key_signer
lazy from verify.release.trust import create_offline_verifier


def create_signer(key: Path | None, trust_config: Path | None = None) -> Signer:
    """Create the signer. Call this once, before any child process starts: it removes secrets from the environment."""
    secrets = pop_environment_secrets()
    if key is None:
        return KeylessSigner(secrets, trust_config)
    if trust_config is not None:
        raise InputError("--trust-config is for keyless signing, and cannot go with --key")
    return load_key_signer(key, secrets.get(PASSPHRASE_VARIABLE))


def load_expected_signer(
    key: Path | None, identity: str | None = None, issuer: str | None = None, trust_config: Path | None = None
) -> ExpectedSigner:
    if key is not None:
        if (identity, issuer, trust_config) != (None, None, None):
            raise InputError("--key cannot go with --identity, --issuer or --trust-config")
        return load_expected_key(key)
    if not (identity and issuer):
        raise InputError("no expected signer: give --key PEM, or both --identity and --issuer")
    return ExpectedIdentity(identity, issuer, create_offline_verifier(trust_config))
