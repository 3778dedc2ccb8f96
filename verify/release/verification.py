"""Verify an artifact against its bundle. Every failure raises, so there is no boolean result to ignore.

`check_bundle` makes every trust decision and does no I/O. `verify_release` reads each file once and returns its
content, so that a caller never has to read a file that may have changed since.
"""

import codecs
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from verify.base.errors import InputError, RefusedError
from verify.base.files import compute_sha256, read_bytes, wrap_file_errors
from verify.release import provenance as slsa
from verify.release.bundle import PAYLOAD_TYPE
from verify.release.interface import ExpectedSigner
from verify.release.statement import require_releasable

BUNDLE_SUFFIX = ".sigstore.json"
_MEBIBYTE = 1 << 20
# Both files are read into memory before they are trusted.
MAX_ARTIFACT_BYTES = 1024 * _MEBIBYTE
MAX_BUNDLE_BYTES = 16 * _MEBIBYTE
# The description, JSON path and expected value of each field that identifies a statement as this tool's.
_TYPE_FIELDS = (
    ("statement type", ("_type",), slsa.STATEMENT_TYPE),
    ("predicate type", ("predicateType",), slsa.PREDICATE_TYPE),
    ("build type", ("predicate", "buildDefinition", "buildType"), slsa.BUILD_TYPE),
    ("statement format", ("predicate", "buildDefinition", "internalParameters", "format"), slsa.FORMAT_VERSION),
)


@dataclass(frozen=True)
class ExpectedContract:
    file: Path
    digests: frozenset[str]

    @classmethod
    def from_file(cls, file: Path) -> ExpectedContract:
        """Hash `file` with each line ending, with and without a BOM: a checkout may change either, to no effect."""
        content = read_bytes(file)
        lf_content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        crlf_content = lf_content.replace(b"\n", b"\r\n")
        variants = (content, lf_content, crlf_content, codecs.BOM_UTF8 + lf_content, codecs.BOM_UTF8 + crlf_content)
        return cls(file, frozenset(map(compute_sha256, variants)))


@dataclass(frozen=True)
class VerificationPolicy:
    signer: ExpectedSigner
    commit: str | None = None  # a full hash
    contracts: tuple[ExpectedContract, ...] = ()


@dataclass(frozen=True)
class VerifiedRelease:
    file: Path
    artifact: bytes
    bundle: bytes
    statement: slsa.Statement
    signer: str


def get_bundle_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + BUNDLE_SUFFIX)


def verify_release(file: Path, policy: VerificationPolicy) -> VerifiedRelease:
    artifact = read_bounded_file(file, MAX_ARTIFACT_BYTES)
    bundle_path = get_bundle_path(file)
    if not bundle_path.exists():
        raise RefusedError(f"{file}: missing bundle: there is no {bundle_path}, which `release` writes")
    try:
        bundle = read_bounded_file(bundle_path, MAX_BUNDLE_BYTES)
        statement = check_bundle(bundle, compute_sha256(artifact), policy)
    except InputError as error:
        raise RefusedError(f"{file}: damaged bundle: {error}") from error
    except RefusedError as error:
        raise RefusedError(f"{file}: {error}") from error
    return VerifiedRelease(file, artifact, bundle, statement, policy.signer.name)


def check_bundle(bundle: bytes, digest: str, policy: VerificationPolicy) -> slsa.Statement:
    # 1. The expected signer signed this payload. The payload is not parsed before this check.
    payload_type, payload = policy.signer.verify_bundle(bundle)

    # 2. The payload is this tool's provenance, and not something else that the same signer signed.
    if payload_type != PAYLOAD_TYPE:
        raise RefusedError(f"another payload type: {payload_type!r}, not {PAYLOAD_TYPE}")
    statement = _parse_statement(payload)

    # 3. Its only subject has this digest. The name is ignored, because a release may be renamed.
    signed_digests = [subject.digest.get("sha256") for subject in statement.subject]
    if signed_digests != [digest]:
        signed_text = " and ".join(f"sha256:{signed_digest}" for signed_digest in signed_digests) or "no file"
        raise RefusedError(f"other bytes: the file is sha256:{digest}, but what was signed is {signed_text}")

    # 4. The gate passed the artifact, in a run that permits a release.
    require_releasable(statement.internal_parameters, digest)

    # 5. The artifact was built from the expected commit.
    if policy.commit is not None:
        _require_commit(statement.external_parameters.source, policy.commit)

    # 6. It was checked against the expected contract.
    contract_digest = statement.external_parameters.contract.digest.get("sha256")
    for contract in policy.contracts:
        if contract_digest not in contract.digests:
            raise RefusedError(
                f"another contract: it was checked against sha256:{contract_digest}, which is not {contract.file}"
            )
    return statement


def read_bounded_file(file: Path, max_bytes: int) -> bytes:
    with wrap_file_errors(file, "read"):
        file_status = file.stat()
    if not stat.S_ISREG(file_status.st_mode):
        raise InputError(f"{file}: not a regular file")
    if file_status.st_size > max_bytes:
        raise InputError(f"{file}: larger than the limit of {max_bytes // _MEBIBYTE:,} MiB")
    return read_bytes(file)


def _parse_statement(payload: bytes) -> slsa.Statement:
    try:
        document = msgspec.json.decode(payload)
        for description, path, expected in _TYPE_FIELDS:
            actual = _get_nested_value(document, path)
            if actual != expected:
                raise RefusedError(f"another {description}: expected {expected}, got {actual!r}")
        return msgspec.convert(document, slsa.Statement)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(f"malformed statement: {error}") from error


def _get_nested_value(document: Any, path: tuple[str, ...]) -> object:
    value = document
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _require_commit(source: slsa.Source, commit: str) -> None:
    if source.commit is None:
        raise RefusedError(f"no commit: the statement records none ({source.absent}), and {commit} was expected")
    if source.commit != commit:
        raise RefusedError(f"another commit: it was built from {source.commit}, not {commit}")
    if source.dirty is not False:
        raise RefusedError(f"dirty tree: it was built from {commit} with uncommitted changes")
