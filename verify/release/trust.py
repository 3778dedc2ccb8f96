"""Load the trusted Sigstore instance: the public one, or the one that a trust config describes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from sigstore.errors import Error
from sigstore.models import ClientTrustConfig, TrustedRoot
from sigstore.sign import SigningContext
from sigstore.verify import Verifier
from sigstore_models.trustroot import v1 as trustroot

from verify.base.errors import InputError
from verify.base.files import read_text

_PUBLIC_TUF_URL = "https://tuf-repo-cdn.sigstore.dev"
_MAX_CAUSE_LINE_COUNT = 3  # a validation error has several lines for each invalid field


def create_offline_verifier(file: Path | None) -> Verifier:
    """Create a verifier from the trust config or trusted root in `file`, or from sigstore's bundled public root.

    sigstore's own offline mode is avoided: it writes a cache in the home directory, and trusts that cache's content.
    """
    if file is None:
        bundled_root = resources.files("sigstore._store") / quote(_PUBLIC_TUF_URL, safe="") / "trusted_root.json"
        return _create_verifier(bundled_root.read_text(encoding="utf-8"))
    text = read_text(file)
    with _wrap_parse_errors(file, "trust config or trusted root"):
        document = json.loads(text)
        return _create_verifier(json.dumps(document["trustedRoot"]) if "trustedRoot" in document else text)


def create_signing_services(file: Path | None) -> tuple[SigningContext, Verifier]:
    """Create the services from the trust config in `file`, or fetch the public instance's current config."""
    if file is None:
        try:
            return _create_services(ClientTrustConfig.production())
        except (Error, OSError) as error:
            raise InputError(f"cannot fetch the public Sigstore trust config: {error}; offline, give --key") from error
    text = read_text(file)
    with _wrap_parse_errors(file, "trust config"):
        return _create_services(ClientTrustConfig.from_json(text))


def _create_verifier(root_json: str) -> Verifier:
    return Verifier(trusted_root=TrustedRoot(trustroot.TrustedRoot.from_json(root_json)))


def _create_services(config: ClientTrustConfig) -> tuple[SigningContext, Verifier]:
    return SigningContext.from_trust_config(config), Verifier(trusted_root=config.trusted_root)


@contextmanager
def _wrap_parse_errors(file: Path, document_type: str) -> Iterator[None]:
    try:
        yield
    except (Error, ValueError, TypeError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:_MAX_CAUSE_LINE_COUNT])
        raise InputError(f"{file}: not a Sigstore {document_type}: {cause}") from error
