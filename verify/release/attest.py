"""The last step of a release: write the SBOM and the signed statement next to the artifact."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from verify.base.errors import RefusedError
from verify.base.files import compute_sha256, read_bytes, write_atomically
from verify.base.git import SourceState
from verify.datamodel.result import Result
from verify.release.interface import Signer
from verify.release.libraries import LinkedLibrary
from verify.release.sbom import build_sbom
from verify.release.statement import build_statement
from verify.release.verification import VerificationPolicy, check_bundle, get_bundle_path

SBOM_SUFFIX = ".cdx.json"


def attest_artifact(
    result: Result,
    artifact: Path,
    signer: Signer,
    *,
    source: SourceState,
    rebuilt_sha256: str,
    companions: Sequence[Path] = (),
    libraries: Sequence[LinkedLibrary] = (),
) -> Path:
    """Write the SBOM and the signed bundle of `artifact`, and return the bundle's path.

    `companions` are files next to the artifact, such as its debug file. Nothing is written unless `result` is
    releasable and the new signature verifies.
    """
    artifact_sha256 = compute_sha256(read_bytes(artifact))
    companion_digests = {file.name: compute_sha256(read_bytes(file)) for file in companions}
    sbom_path = artifact.with_name(artifact.name + SBOM_SUFFIX)
    sbom = build_sbom(result, artifact.name, libraries)
    companion_digests[sbom_path.name] = compute_sha256(sbom)
    statement = build_statement(
        result,
        name=artifact.name,
        sha256=artifact_sha256,
        source=source,
        rebuilt_sha256=rebuilt_sha256,
        companions=companion_digests,
        libraries=libraries,
    )
    bundle = signer.sign_statement(msgspec.json.encode(statement))
    try:
        check_bundle(bundle, artifact_sha256, VerificationPolicy(signer.expected_signer))
    except RefusedError as error:
        raise RefusedError(f"the new signature does not verify, and was discarded: {error}") from error
    bundle_path = get_bundle_path(artifact)
    write_atomically(sbom_path, sbom)
    write_atomically(bundle_path, bundle)
    return bundle_path
