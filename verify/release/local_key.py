"""Signing and verifying with a PEM key on disk. Nothing here uses the network or imports sigstore."""

import base64
import getpass
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from verify.base.errors import InputError, RefusedError
from verify.base.files import read_bytes
from verify.release import bundle as dsse
from verify.release.credentials import PASSPHRASE_VARIABLE

_STDIN_DESCRIPTOR = 0

_PrivateKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey


@dataclass(frozen=True)
class ExpectedKey:
    key: dsse.PublicKey

    @property
    def hint(self) -> str:
        der = self.key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        return base64.b64encode(hashlib.sha256(der).digest()).decode()

    @property
    def name(self) -> str:
        return f"the key {self.hint}"

    def verify_bundle(self, bundle: bytes) -> tuple[str, bytes]:
        parsed_bundle = dsse.parse_bundle(bundle)
        envelope = parsed_bundle.dsse_envelope
        claimed_key = parsed_bundle.verification_material.public_key
        if claimed_key is None:
            raise RefusedError(f"another signer: it is signed keyless, not by {self.name}; see --identity")
        if envelope.is_signed_by(self.key):
            return envelope.payload_type, envelope.payload
        if claimed_key.hint != self.hint:
            raise RefusedError(f"another signer: it names the key {claimed_key.hint!r}, not {self.name}")
        raise RefusedError(dsse.ALTERED_PAYLOAD_MESSAGE)


@dataclass(frozen=True)
class KeySigner:
    key: _PrivateKey

    @property
    def expected_signer(self) -> ExpectedKey:
        return ExpectedKey(self.key.public_key())

    def sign_statement(self, statement: bytes) -> bytes:
        message = dsse.encode_dsse_message(dsse.PAYLOAD_TYPE, statement)
        if isinstance(self.key, ed25519.Ed25519PrivateKey):
            signature = self.key.sign(message)
        else:
            signature = self.key.sign(message, ec.ECDSA(hashes.SHA256()))
        envelope = dsse.Envelope(statement, dsse.PAYLOAD_TYPE, (dsse.Signature(signature),))
        material = dsse.VerificationMaterial(dsse.KeyHint(self.expected_signer.hint))
        return msgspec.json.encode(dsse.Bundle(dsse.MEDIA_TYPE, material, envelope))


def load_key_signer(file: Path, passphrase: str | None) -> KeySigner:
    pem = read_bytes(file)
    if b"PUBLIC KEY-----" in pem and b"PRIVATE KEY-----" not in pem:
        raise InputError(f"{file}: this is a public key; signing needs the private one")
    try:
        try:
            key = serialization.load_pem_private_key(pem, None)
        except TypeError:  # cryptography raises this for an encrypted key
            key = _decrypt_private_key(file, pem, passphrase or _prompt_for_passphrase(file))
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(
            f"{file}: not a PEM private key as OpenSSL writes it (OpenSSH's and cosign's own formats are not read)"
        ) from error
    if not isinstance(key, _PrivateKey) or not _is_supported_key(key.public_key()):
        raise _build_unsupported_key_error(file, key)
    return KeySigner(key)


def load_expected_key(file: Path) -> ExpectedKey:
    pem = read_bytes(file)
    if b"PRIVATE KEY-----" in pem:
        raise InputError(f"{file}: this is a private key; verifying needs the public one (`openssl pkey -pubout`)")
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"{file}: not a PEM public key") from error
    if not isinstance(key, dsse.PublicKey) or not _is_supported_key(key):
        raise _build_unsupported_key_error(file, key)
    return ExpectedKey(key)


def _prompt_for_passphrase(file: Path) -> str:
    if not os.isatty(_STDIN_DESCRIPTOR):
        raise InputError(f"{file}: the key is encrypted; set {PASSPHRASE_VARIABLE}, or run on a terminal to be asked")
    return getpass.getpass(f"Passphrase for {file}: ")


def _decrypt_private_key(file: Path, pem: bytes, passphrase: str) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(pem, os.fsencode(passphrase))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: wrong passphrase") from error


def _is_supported_key(key: dsse.PublicKey) -> bool:
    return isinstance(key, ed25519.Ed25519PublicKey) or isinstance(key.curve, ec.SECP256R1)


def _build_unsupported_key_error(file: Path, key: object) -> InputError:
    if isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey):
        key_type = key.curve.name
    else:
        key_type = type(key).__name__.removesuffix("PrivateKey").removesuffix("PublicKey")
    return InputError(f"{file}: the key's type is {key_type}; use a P-256 or an ed25519 key")
