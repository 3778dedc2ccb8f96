"""Export the previous release from git, build it with its own contract and lock file, and run its trials."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from verify.base.errors import InputError
from verify.base.files import read_bytes, write_atomically
from verify.base.git import exists_at, export_commit, format_revision, resolve_local_commit
from verify.base.lfs import LfsPointerError, describe_missing_object
from verify.base.run_resources import RunResources
from verify.build.artifacts import BuildMode
from verify.contract.load import load_contract
from verify.contract.model import Contract
from verify.datamodel.case import PreviousReleaseRun
from verify.datamodel.trial import InitialState
from verify.gate.prepare import Preflight, PreflightError
from verify.runner.soul_build import SoulBuild
from verify.trials.rollback import run_rollbacks

_MAX_QUOTED_FINDING_COUNT = 3


class CheckedOutRevision(Struct, frozen=True):
    name: str
    commit: str
    contract: Contract | None  # None: the revision cannot be built
    error: str = ""  # why `contract` is None
    submodule_errors: tuple[str, ...] = ()


def check_out_revision(revision: str, contract: Contract, resources: RunResources) -> CheckedOutRevision:
    commit = resolve_local_commit(revision, contract.root)
    name = format_revision(revision, commit)
    if not exists_at(commit, contract.file):
        raise InputError(f"{revision!r} has no {contract.file.name}, so it cannot be built as the previous release")
    submodule_errors: list[InputError] = []
    root = export_commit(commit, contract.root, resources.create_directory("previous"), submodule_errors.append)
    try:
        previous_contract = load_contract(root / contract.file.name)
    except LfsPointerError:
        return CheckedOutRevision(name, commit, None, f"{describe_missing_object(contract.file.name, commit)}.")
    except InputError:  # its message may quote a line that contains a secret
        return CheckedOutRevision(name, commit, None, "its contract cannot be read.")
    source = previous_contract.soul.source
    if not _is_exported(root / source, resources):  # the working tree's source would be compared with itself
        return CheckedOutRevision(name, commit, None, f"its source, {source}, is outside the repository.")
    _copy_untracked_fixtures(previous_contract, contract.root, resources)
    return CheckedOutRevision(name, commit, previous_contract, submodule_errors=tuple(map(str, submodule_errors)))


def _is_exported(path: Path, resources: RunResources) -> bool:
    return path.resolve().is_relative_to(resources.directory.resolve())


def _copy_untracked_fixtures(previous_contract: Contract, working_root: Path, resources: RunResources) -> None:
    """Copy the fixtures that the export lacks from `working_root`, since a private fixture is not in git."""
    for name in previous_contract.boot.files.values():
        exported_path = (previous_contract.root / name).resolve()
        working_path = working_root / name
        if not exported_path.exists() and working_path.is_file() and _is_exported(exported_path, resources):
            write_atomically(exported_path, read_bytes(working_path))


def run_previous_release(
    revision: CheckedOutRevision,
    preflight: Preflight,
    soul: SoulBuild,
    build_mode: BuildMode,
    snapshots: Sequence[InitialState],
    progress: Callable[[str], None],
    record_error: Callable[[Exception], None],
) -> PreviousReleaseRun:
    """Build `revision` and run it in alternation with `soul`. `record_error` is passed to `run_rollbacks`."""
    run = PreviousReleaseRun(name=revision.name, commit=revision.commit)
    contract = revision.contract
    if not contract:
        return replace(run, build_error=revision.error)
    progress(f"building {revision.name}")
    try:
        previous_soul = preflight.copy_for_previous_release(contract).build_soul(build_mode)
    except (PreflightError, InputError) as error:
        messages = [_describe_build_error(error, revision.commit, contract.root), *revision.submodule_errors]
        return replace(run, build_error=" ".join(messages))
    case, rollbacks = run_rollbacks(previous_soul, soul, snapshots, progress, record_error)
    signatures = (_format_builtin_signatures(previous_soul), _format_builtin_signatures(soul))
    return replace(run, case=case, rollbacks=rollbacks, builtin_signatures=signatures)


def _format_builtin_signatures(soul: SoulBuild) -> dict[str, str]:
    return {
        name: f"({', '.join(parameter.name for parameter in signature.parameters)})"
        for name, signature in soul.source_facts.builtins.items()
    }


def _describe_build_error(error: PreflightError | InputError, commit: str, root: Path) -> str:
    if isinstance(error, LfsPointerError):
        return f"{describe_missing_object(os.path.relpath(error.path, root), commit)}."
    if isinstance(error, PreflightError):
        message = " ".join(finding.message for finding in error.check.findings[:_MAX_QUOTED_FINDING_COUNT])
    else:
        message = f"{error}."
    return message.replace(f"{root}/", "")
