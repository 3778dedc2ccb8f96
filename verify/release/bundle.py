"""The parts of a Sigstore bundle that key and keyless signing share: the DSSE envelope and the claimed signer."""

from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from msgspec import Meta, Struct

from verify.base.errors import RefusedError

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
ALTERED_PAYLOAD_MESSAGE = "altered payload: the statement or its signature was changed after signing"
_BASE64_BLOCK_LENGTH = 4

PublicKey = ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey


class Signature(Struct, frozen=True):
    sig: bytes


class Envelope(Struct, frozen=True, rename="camel"):
    payload: bytes
    payload_type: str
    signatures: Annotated[tuple[Signature, ...], Meta(min_length=1, max_length=1)]

    def is_signed_by(self, key: PublicKey) -> bool:
        signature = self.signatures[0].sig
        message = encode_dsse_message(self.payload_type, self.payload)
        try:
            if isinstance(key, ed25519.Ed25519PublicKey):
                key.verify(signature, message)
            else:
                key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


class KeyHint(Struct, frozen=True):
    hint: str = ""  # not signed, so it may only select an error message


class VerificationMaterial(Struct, frozen=True, rename="camel"):
    public_key: KeyHint | None = None  # None in a keyless bundle, which has a certificate instead
    tlog_entries: tuple[msgspec.Raw, ...] = ()


class Bundle(Struct, frozen=True, rename="camel"):
    media_type: str
    verification_material: VerificationMaterial
    dsse_envelope: Envelope


def normalize_bundle(data: bytes) -> bytes:
    """Return the bundle's JSON with its envelope in standard, padded base64. DSSE also allows URL-safe base64."""
    try:
        document = msgspec.json.decode(data.decode("utf-8-sig"))
        match document:
            case {"dsseEnvelope": {"payload": str(), "signatures": [{"sig": str()} as signature]} as envelope}:
                envelope["payload"] = _normalize_base64(envelope["payload"])
                signature["sig"] = _normalize_base64(signature["sig"])
        return msgspec.json.encode(document)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(f"damaged bundle: {error}") from error


def _normalize_base64(text: str) -> str:
    standard_text = text.replace("-", "+").replace("_", "/")
    if text.endswith("="):
        return standard_text
    padding_length = -len(text) % _BASE64_BLOCK_LENGTH
    return standard_text + "=" * padding_length


def parse_bundle(data: bytes) -> Bundle:
    try:
        bundle = msgspec.json.decode(normalize_bundle(data), type=Bundle)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RefusedError(f"damaged bundle: {error}") from error
    if bundle.media_type != MEDIA_TYPE:
        raise RefusedError(f"damaged bundle: expected media type {MEDIA_TYPE}, got {bundle.media_type!r}")
    return bundle


def encode_dsse_message(payload_type: str, payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding, which binds `payload_type` to `payload`."""
    encoded_type = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(encoded_type), encoded_type, len(payload), payload)
