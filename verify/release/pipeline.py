"""The release pipeline: the deep gate, an independent rebuild, then a signature.

Invariants:
- No other module calls `attest_artifact`.
- The artifact is signed in a private staging directory. It is written to the output directory last, after its
  companions.
- A run that raises leaves no release files in the output directory.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from verify.base.errors import RefusedError
from verify.base.files import compute_sha256, read_bytes, write_atomically
from verify.base.git import SourceState, find_previous_tag, get_source_state, is_shallow_clone, list_changed_files
from verify.base.run_resources import RunResources
from verify.base.text import format_list
from verify.build.artifacts import DEBUG_FILENAME, EXECUTABLE_FILENAME, BuildArtifacts
from verify.build.toolchain import ToolError
from verify.contract.load import load_contract
from verify.contract.model import Contract
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, Result, build_check, compute_verdict
from verify.gate.options import GateOptions
from verify.gate.outputs import (
    COMPANION_FILE_NAMES,
    MISMATCH_FILE_NAMES,
    REPORT_FILE_NAME,
    list_input_files,
    prepare_output_directory,
    require_releasable_directory,
)
from verify.gate.pipeline import verify_soul
from verify.gate.previous_release import CheckedOutRevision, check_out_revision
from verify.release.attest import attest_artifact
from verify.release.binary_diff import MAX_LISTED_SECTION_COUNT, find_differing_sections, run_diffoscope
from verify.release.interface import Signer
from verify.release.key_isolation import validate_key_isolation
from verify.release.rebuild import ReleaseBuild, rebuild_executable
from verify.report.formats import render_report
from verify.sandbox.tools import ToolSandbox

_SHORT_DIGEST_LENGTH = 12  # hex digits
_EXECUTABLE_MODE = 0o777  # before the umask
_REPRODUCIBILITY_SUMMARY = "a second build, with no cache and in another environment, gave the same bytes"


def run_release(
    contract: Contract,
    options: GateOptions,
    signer: Signer,
    key: Path | None,
    progress: Callable[[str], None] = lambda step: None,
    extra_output_paths: tuple[Path, ...] = (),
    warn: Callable[[str], None] = lambda warning: None,
    no_previous: bool = False,
) -> Result:
    """Run the deep gate on `contract` and, if it passes, write the signed release to `options.out`.

    `key` is the signer's key file, which the sandbox hides. `extra_output_paths` do not make the tree dirty.
    """
    output_directory = options.out
    assert output_directory, "a release requires options.out"
    prepare_output_directory(output_directory)
    _require_releasable_contract(contract)
    hidden_file = validate_key_isolation(key, contract, options.snapshots)
    ignored_paths = _select_ignored_paths(contract, (output_directory, *extra_output_paths, options.keep))
    source = get_source_state(contract.root, ignored_paths)
    caveats = _warn_about_source_state(contract, source, ignored_paths, warn)
    revision = _select_previous_revision(contract, options, source, no_previous)
    if revision is None:
        caveat = f"No upgrade or rollback was tried: {_explain_missing_previous(contract, source, no_previous)}."
        caveats.append(caveat)
        warn(caveat)
    options = msgspec.structs.replace(options, deep=True, smoke=False)
    try:
        with RunResources() as resources:
            previous = _check_out_previous_release(revision, contract, key, resources)
            result, artifacts, tool_sandbox = verify_soul(
                contract, options, resources, progress, previous, has_signing_secret=True, hidden_file=hidden_file
            )
            if result.verdict == "pass" and artifacts and tool_sandbox:
                progress("building again")
                executable = artifacts.files[EXECUTABLE_FILENAME]
                check, rebuild = check_rebuild(contract, executable, output_directory, resources, tool_sandbox)
                result = _add_release_check(result, check, caveats, output_directory)
                if result.artifact and rebuild:
                    _require_unchanged_source(contract, source, ignored_paths)
                    progress("signing")
                    staging_directory = resources.create_directory("release")
                    _write_release(result, artifacts, rebuild, signer, source, staging_directory, output_directory)
        if not result.artifact:
            write_atomically(output_directory / REPORT_FILE_NAME, render_report(result, "json").encode())
        return result
    except BaseException:
        prepare_output_directory(output_directory)
        raise


def _require_releasable_contract(contract: Contract) -> None:
    require_releasable_directory(contract.root)
    if contract != load_contract(contract.file):
        raise RefusedError(f"{contract.file}: only the contract as this file states it can be released")


def _require_unchanged_source(contract: Contract, expected_source: SourceState, ignored_paths: list[Path]) -> None:
    if get_source_state(contract.root, ignored_paths) != expected_source:
        raise RefusedError(f"{contract.root}: the repository changed during the release; run it again")


def _select_ignored_paths(contract: Contract, output_paths: Iterable[Path | None]) -> list[Path]:
    """Return the `output_paths` in which an untracked file does not make the tree dirty.

    A directory such as `dist` also holds inputs. It is not ignored, because an untracked input makes the tree dirty.
    """
    input_files = [file.resolve() for file in list_input_files(contract)]
    ignored_paths = []
    for path in filter(None, output_paths):
        if not any(file.is_relative_to(path.resolve()) for file in input_files):
            ignored_paths.append(path)
    return ignored_paths


def _warn_about_source_state(
    contract: Contract, source: SourceState, ignored_paths: list[Path], warn: Callable[[str], None]
) -> list[str]:
    """Call `warn` unless `source` is a clean commit, and return the caveats to add to the result's scope."""
    consequence = "so `verify-release --commit` and `publish --commit` will refuse this release."
    if source.is_dirty:
        caveat = f"The tree is dirty: it has uncommitted changes, {consequence}"
        warn(f"{caveat} Not committed: {format_list(list_changed_files(contract.root, ignored_paths))}.")
        return [caveat]
    if not source.commit:
        caveat = f"No commit is recorded ({source.no_commit_reason}), {consequence}"
        warn(caveat)
        return [caveat]
    return []


def _select_previous_revision(
    contract: Contract, options: GateOptions, source: SourceState, no_previous: bool
) -> str | None:
    if options.previous is not None:
        return options.previous
    if no_previous or not source.commit:
        return None
    return find_previous_tag(contract.file)


def _explain_missing_previous(contract: Contract, source: SourceState, no_previous: bool) -> str:
    if no_previous or not source.commit:
        return source.no_commit_reason or "--no-previous was given"
    if is_shallow_clone(contract.root):
        return "this shallow clone shows no earlier tag; fetch all history and tags, as `fetch-depth: 0` does"
    return f"no earlier tag has a {contract.file.name}"


def _check_out_previous_release(
    revision: str | None, contract: Contract, key: Path | None, resources: RunResources
) -> CheckedOutRevision | None:
    """Check out `revision`, and raise InputError if its inputs would expose `key`."""
    if revision is None:
        return None
    previous = check_out_revision(revision, contract, resources)
    if previous.contract:
        validate_key_isolation(key, previous.contract, ())
    return previous


def check_rebuild(
    contract: Contract, executable: bytes, output_directory: Path, resources: RunResources, tool_sandbox: ToolSandbox
) -> tuple[Check, ReleaseBuild | None]:
    """Rebuild and compare with `executable`. Return the `release` check, and the rebuild unless it failed."""
    try:
        rebuild = rebuild_executable(contract, resources, tool_sandbox)
    except ToolError as error:
        if resource_error := resources.host_monitor.diagnose_failure(error, error.output):
            raise resource_error from error
        remedy = "The build must not depend on its directory, the time zone, the locale or the umask."
        finding = Finding(FindingCode.RELEASE_REBUILD_FAILED, "The second build failed.", remedy, output=error.output)
        return build_check("release", _REPRODUCIBILITY_SUMMARY, [], [finding]), None
    findings = []
    if rebuild.executable != executable:
        findings.append(_record_mismatch(executable, rebuild.executable, output_directory, resources, tool_sandbox))
    coverage = Coverage.create_complete("executables", "every byte", 2, "one gated and one rebuilt in this run")
    return build_check("release", _REPRODUCIBILITY_SUMMARY, [coverage], findings), rebuild


def _record_mismatch(
    expected: bytes, actual: bytes, output_directory: Path, resources: RunResources, tool_sandbox: ToolSandbox
) -> Finding:
    """Write both executables to `output_directory`, and return the finding that describes their difference."""
    expected_path, actual_path = (output_directory / name for name in MISMATCH_FILE_NAMES)
    write_atomically(expected_path, expected)
    write_atomically(actual_path, actual)
    sections = find_differing_sections(expected, actual)
    location = f"in {format_list(sections, MAX_LISTED_SECTION_COUNT)}" if sections else "outside their sections"
    expected_digest = compute_sha256(expected)[:_SHORT_DIGEST_LENGTH]
    actual_digest = compute_sha256(actual)[:_SHORT_DIGEST_LENGTH]
    return Finding(
        FindingCode.RELEASE_NOT_REPRODUCIBLE,
        f"The gated build is {expected_digest} and the second is {actual_digest}. They differ {location}.",
        f"Compare {expected_path} with {actual_path} (diffoscope does), "
        "and remove what varies from the flags or compiler.",
        names=tuple(sections),
        output=run_diffoscope(expected_path, actual_path, resources, tool_sandbox),
    )


def _add_release_check(result: Result, check: Check, caveats: list[str], output_directory: Path) -> Result:
    """Return `result` resealed with `check` and `caveats`. It has an artifact only if `check` passed."""
    checks = (*result.checks, check)
    artifact = str(output_directory / EXECUTABLE_FILENAME) if check.outcome == "pass" else None
    return msgspec.structs.replace(
        result, checks=checks, verdict=compute_verdict(checks), artifact=artifact, scope=(*result.scope, *caveats)
    ).attach_seal()


def _write_release(
    result: Result,
    artifacts: BuildArtifacts,
    rebuild: ReleaseBuild,
    signer: Signer,
    source: SourceState,
    staging_directory: Path,
    output_directory: Path,
) -> None:
    for name in (EXECUTABLE_FILENAME, DEBUG_FILENAME):
        write_atomically(staging_directory / name, artifacts.files[name])
    write_atomically(staging_directory / REPORT_FILE_NAME, render_report(result, "json").encode())
    attest_artifact(
        result,
        staging_directory / EXECUTABLE_FILENAME,
        signer,
        source=source,
        rebuilt_sha256=compute_sha256(rebuild.executable),
        companions=[staging_directory / DEBUG_FILENAME, staging_directory / REPORT_FILE_NAME],
        libraries=rebuild.libraries,
    )
    for name in COMPANION_FILE_NAMES:
        write_atomically(output_directory / name, read_bytes(staging_directory / name))
    executable = artifacts.files[EXECUTABLE_FILENAME]
    write_atomically(output_directory / EXECUTABLE_FILENAME, executable, mode=_EXECUTABLE_MODE)
