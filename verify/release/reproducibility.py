"""Check that this checkout builds the signed artifact, and list the inputs and tools that differ from the release."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_bytes
from verify.base.git import UnsafeRepositoryError, get_source_state, list_changed_files
from verify.base.run_resources import RunResources
from verify.base.text import format_list
from verify.build.toolchain import Toolchain, ToolError
from verify.contract.lock import read_runtime_files
from verify.contract.model import Contract
from verify.release.binary_diff import MAX_LISTED_SECTION_COUNT, find_differing_sections
from verify.release.provenance import Resource, Statement
from verify.release.rebuild import ReleaseBuild, build_executable
from verify.release.verification import VerifiedRelease

_SHORT_DIGEST_LENGTH = 12  # hex digits
_UNRECORDED_INPUTS_HINT = (
    "Every input and tool that the release recorded is the same here. Look at what it does not record: the "
    "system's headers, the assembler, objcopy, a file that git ignores, or a flag such as -march=native."
)


class ReproducibilityResult(Struct, frozen=True):
    is_identical: bool
    summary: str
    differences: tuple[str, ...]


def check_reproducibility(release: VerifiedRelease, contract: Contract) -> ReproducibilityResult:
    statement = release.statement
    differences = [
        *_compare_repository(statement, contract.root, release.file),
        *_compare_contract_files(statement, contract),
        *_compare_runtime_files(statement, contract),
    ]
    try:
        with RunResources() as resources:
            build = build_executable(contract, Toolchain(contract, resources))
    except ToolError as error:
        summary = f"This checkout does not build:\n{error.output.rstrip()}"
        return ReproducibilityResult(False, summary, tuple(differences))
    differences += _compare_toolchain(statement, build)
    if build.executable == release.artifact:
        return ReproducibilityResult(True, "This checkout builds the same bytes.", tuple(differences))
    summary = f"This checkout builds other bytes: sha256:{compute_sha256(build.executable)}."
    if sections := find_differing_sections(release.artifact, build.executable):
        summary += f" They differ in {format_list(sections, MAX_LISTED_SECTION_COUNT)}."
    return ReproducibilityResult(False, summary, tuple(differences or [_UNRECORDED_INPUTS_HINT]))


def _compare_repository(statement: Statement, root: Path, artifact: Path) -> Iterator[str]:
    signed_source = statement.external_parameters.source
    if signed_source.dirty:
        yield "the release was built with uncommitted changes, which no checkout has"
    changed_files: list[str] = []
    try:
        local_source = get_source_state(root)
        if local_source.commit:
            release_files = list(artifact.parent.glob(f"{artifact.stem}*"))
            changed_files = list_changed_files(root, release_files)
    except UnsafeRepositoryError as error:
        yield f"commit: {error}"
        return
    except InputError:  # the executables can still be compared
        yield "commit: git cannot read this repository"
        return
    if signed_source.commit and local_source.commit != signed_source.commit:
        yield _format_difference("commit", signed_source.commit, local_source.commit)
    if changed_files:
        yield f"uncommitted here: {format_list(changed_files)}"


def _compare_contract_files(statement: Statement, contract: Contract) -> Iterator[str]:
    files = {"contract": contract.file, "lock": contract.lock_file, "source": contract.root / contract.soul.source}
    for role, file in files.items():
        local_digest = compute_sha256(read_bytes(file)) if file.exists() else None
        for dependency in _get_signed_dependencies(statement, role):
            signed_digest = dependency.digest.get("sha256")
            if signed_digest != local_digest:
                subject = f"{role} {file.name}"
                yield _format_difference(subject, _format_digest(signed_digest), _format_digest(local_digest))


def _compare_runtime_files(statement: Statement, contract: Contract) -> Iterator[str]:
    local_files = read_runtime_files(contract.root / contract.runtime.path)
    local_digests = {name: _format_digest(compute_sha256(content)) for name, content in local_files.items()}
    signed_files = _get_signed_dependencies(statement, "runtime")
    signed_digests = {file.name: _format_digest(file.digest.get("sha256")) for file in signed_files}
    yield from _compare_by_name("runtime file", signed_digests, local_digests)


def _compare_toolchain(statement: Statement, build: ReleaseBuild) -> Iterator[str]:
    signed_toolchain = statement.internal_parameters.toolchain
    for subject, signed_value, local_value in (
        ("compiler", signed_toolchain.compiler, build.compiler),
        ("linker", signed_toolchain.linker, build.linker),
        ("flags", " ".join(signed_toolchain.flags), " ".join(build.flags)),
        ("shared libraries", " ".join(signed_toolchain.libraries), " ".join(build.needed_libraries)),
    ):
        if signed_value != local_value:
            yield _format_difference(subject, signed_value, local_value)
    signed_libraries = _get_signed_dependencies(statement, "library")
    if not signed_libraries:  # a statement of release 0.1.0 records no libraries
        return
    signed_digests = {
        library.name: _format_digest(library.digest.get("sha256"), library.annotations.get("version"))
        for library in signed_libraries
    }
    local_digests = {library.name: _format_digest(library.sha256, library.version) for library in build.libraries}
    yield from _compare_by_name("library", signed_digests, local_digests)


def _get_signed_dependencies(statement: Statement, role: str) -> list[Resource]:
    dependencies = statement.predicate.build_definition.resolved_dependencies
    return [dependency for dependency in dependencies if dependency.annotations.get("role") == role]


def _compare_by_name(
    category: str, signed_values: Mapping[str, str | None], local_values: Mapping[str, str | None]
) -> Iterator[str]:
    for name in sorted({*signed_values, *local_values}):
        if signed_values.get(name) != local_values.get(name):
            yield _format_difference(f"{category} {name}", signed_values.get(name), local_values.get(name))


def _format_difference(subject: str, signed_value: str | None, local_value: str | None) -> str:
    return f"{subject}: {signed_value or 'none'} in the release, {local_value or 'none'} here"


def _format_digest(digest: str | None, version: str | None = None) -> str | None:
    if not digest:
        return digest
    short_digest = f"sha256:{digest[:_SHORT_DIGEST_LENGTH]}"
    return f"{short_digest} ({version})" if version else short_digest
