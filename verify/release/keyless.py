"""Signing and verifying through Sigstore: a short-lived certificate for an OIDC identity, and a transparency log.

sigstore's exceptions share no base class, so each call into it catches Exception, and every such handler raises.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from sigstore._internal.fulcio import ExpiredCertificate
from sigstore.dsse import Statement
from sigstore.errors import VerificationError
from sigstore.models import Bundle
from sigstore.oidc import IdentityError, IdentityToken
from sigstore.sign import Signer
from sigstore.verify import Verifier, policy

from verify.base.errors import InputError, RefusedError
from verify.release.bundle import ALTERED_PAYLOAD_MESSAGE, PublicKey, normalize_bundle, parse_bundle
from verify.release.credentials import ID_TOKEN_VARIABLE, get_identity_token
from verify.release.trust import create_signing_services

_ISSUER_EXTENSION_OID = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.1")


@dataclass(frozen=True)
class ExpectedIdentity:
    identity: str
    issuer: str
    verifier: Verifier

    def __post_init__(self) -> None:
        if not (self.identity and self.issuer):  # sigstore treats an empty issuer as any issuer
            raise InputError("the expected identity and its issuer must not be empty")

    @property
    def name(self) -> str:
        return f"{self.identity} (issuer {self.issuer})"

    def verify_bundle(self, bundle: bytes) -> tuple[str, bytes]:
        parsed_bundle = parse_bundle(bundle)
        if parsed_bundle.verification_material.public_key is not None:
            raise RefusedError(f"another signer: it is signed with a key, not by {self.name}; see --key")
        try:
            sigstore_bundle = Bundle.from_json(normalize_bundle(bundle))
            public_key = sigstore_bundle.signing_certificate.public_key()
        except Exception as error:
            raise RefusedError(f"damaged bundle: {error}") from error
        try:
            return self.verifier.verify_dsse(sigstore_bundle, self)
        except RefusedError:
            raise
        except Exception as error:
            if isinstance(public_key, PublicKey) and not parsed_bundle.dsse_envelope.is_signed_by(public_key):
                raise RefusedError(ALTERED_PAYLOAD_MESSAGE) from error
            raise RefusedError(
                f"untrusted certificate or log entry: {error}\n"
                "A private Sigstore instance, or a root newer than the installed sigstore's, needs --trust-config."
            ) from error

    def verify(self, cert: x509.Certificate) -> None:
        """Check the identity in `cert`. sigstore calls this policy hook after it has verified the certificate chain."""
        try:
            policy.Identity(identity=self.identity, issuer=self.issuer).verify(cert)
        except VerificationError as error:
            identity, issuer = _get_certificate_identity(cert)
            raise RefusedError(f"another signer: signed by {identity} (issuer {issuer}), not {self.name}") from error


class KeylessSigner:
    """Requests a certificate on construction, so that a bad token or instance fails before the gate runs.

    Tokens and certificates expire within minutes. `sign_statement` therefore requests another certificate with a new
    token, or with the user's token while that is valid, and otherwise uses the initial certificate.
    """

    def __init__(self, secrets: Mapping[str, str], trust_config: Path | None) -> None:
        self._secrets = secrets
        self._token = self._request_token()
        self._context, verifier = create_signing_services(trust_config)
        self._initial_signer, certificate = self._request_certificate(self._token)
        self.expected_signer = ExpectedIdentity(*_get_certificate_identity(certificate), verifier)

    def sign_statement(self, statement: bytes) -> bytes:
        if not self._secrets.get(ID_TOKEN_VARIABLE):
            signer, _ = self._request_certificate(self._request_token())
        elif self._token.in_validity_period():
            signer, _ = self._request_certificate(self._token)
        else:
            signer = self._initial_signer
        try:
            return signer.sign_dsse(Statement(statement)).to_json().encode()
        except ExpiredCertificate as error:
            raise InputError(
                f"{ID_TOKEN_VARIABLE} and its signing certificate both expired during the gate; "
                "give a longer-lived token"
            ) from error
        except Exception as error:
            raise InputError(f"Sigstore did not log the signature: {_describe_error(error)}") from error

    def _request_token(self) -> IdentityToken:
        try:
            return IdentityToken(get_identity_token(self._secrets))
        except IdentityError as error:
            raise InputError(f"the identity token cannot be used: {error.__cause__ or error}") from None

    def _request_certificate(self, token: IdentityToken) -> tuple[Signer, x509.Certificate]:
        try:
            signer = Signer(token, self._context, cache=True)  # with no cache, it signs with the wrong key
            return signer, signer._signing_cert()
        except Exception as error:
            raise InputError(f"Sigstore issued no signing certificate: {_describe_error(error)}") from error


def _get_certificate_identity(certificate: x509.Certificate) -> tuple[str, str]:
    """Return the identity and the issuer in `certificate`, which often differ from the token's `sub` and `iss`."""
    subject_name = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value
    issuer = certificate.extensions.get_extension_for_oid(_ISSUER_EXTENSION_OID).value.public_bytes()
    identity = subject_name.decode() if isinstance(subject_name, bytes) else str(subject_name)
    return identity, issuer.decode()


def _describe_error(error: Exception) -> str:
    return str(error) or str(error.__cause__ or type(error).__name__)
