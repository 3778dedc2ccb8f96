"""The protocols for signing and for verifying. `local_key.py` and `keyless.py` each implement both."""

from typing import Protocol


class ExpectedSigner(Protocol):
    @property
    def name(self) -> str: ...

    def verify_bundle(self, bundle: bytes) -> tuple[str, bytes]:
        """Return the payload type and the payload, offline. Raise RefusedError unless this signer signed them."""


class Signer(Protocol):
    @property
    def expected_signer(self) -> ExpectedSigner:
        """The signer that a verifier must expect in order to accept these bundles."""

    def sign_statement(self, statement: bytes) -> bytes:
        """Return a Sigstore bundle that holds the in-toto `statement` in a DSSE envelope."""
