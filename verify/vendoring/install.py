"""Install a runtime in the repository and pin it.

Invariants:
- A directory that contains files is never changed or removed.
- The new directory, the contract and the lock are each written by one atomic rename, the lock last.
- Running the command again completes an interrupted installation.
"""

import codecs
import fcntl
import os
import re
import shutil
import signal
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import tomlkit
from msgspec import Struct, structs

from verify.base.errors import InputError, RefusedError
from verify.base.files import compute_sha256, read_bytes, wrap_file_errors, write_atomically
from verify.base.text import format_list
from verify.build.cache import compute_cache_key
from verify.build.sources import get_contract_relative_path
from verify.build.unpinned_runtimes import find_unpinned_runtimes
from verify.contract.load import parse_contract
from verify.contract.lock import load_lock, pin_runtime, read_runtime_files
from verify.contract.model import Contract
from verify.contract.values import parse_version
from verify.datamodel.result import Location
from verify.vendoring.builtins import BuiltinChanges, compare_builtins, write_runtime_files
from verify.vendoring.source import read_runtime_source

# If the target directory has other content, the new directory's name gets a suffix such as `+1a2b3c4d`.
_HASH_SUFFIX_LENGTH = 8
_HASH_SUFFIX_PATTERN = re.compile(rf"\+[0-9a-f]{{{_HASH_SUFFIX_LENGTH}}}$")


class InstallPlan(Struct, frozen=True):
    contract: Contract
    version: str
    path: str  # relative to the contract
    files: dict[str, bytes]
    builtin_changes: BuiltinChanges
    blocking_errors: tuple[str, ...]

    def raise_if_blocked(self) -> None:
        if self.blocking_errors:
            raise RefusedError("\n".join([*self.blocking_errors, "Nothing was changed."]))


def plan_install(
    contract: Contract, source: str, version: str, digest: str | None, *, replace: bool, allow_missing: bool
) -> InstallPlan:
    """Read the runtime at `source` and compare it with the installed one, without writing to the repository."""
    version = version.strip()
    try:
        requested_version = parse_version(version)
    except ValueError as error:
        raise InputError(f"--version: {error}") from error
    lock = load_lock(contract.lock_file)
    files = read_runtime_source(source, digest)
    digests = _compute_digests(files)
    changes = compare_builtins(contract, read_runtime_files(contract.root / contract.runtime.path), files)
    path = _get_install_path(contract, version)
    existing_digests = _compute_digests(read_runtime_files(contract.root / path))
    errors: list[str] = []
    if not replace:
        if lock and parse_version(lock.version) == requested_version:
            errors += _find_content_conflicts(version, f"pinned in {contract.lock_file.name}", lock.files, digests)
        else:
            errors += _find_content_conflicts(version, f"in {path}", existing_digests, digests)
    if changes.unmet_requirements and not allow_missing:
        errors += changes.unmet_requirements
        errors.append("To vendor it anyway, ahead of a change to the soul, use --allow-missing.")
    if existing_digests and existing_digests != digests:
        base_path = _HASH_SUFFIX_PATTERN.sub("", os.path.normpath(path))
        path = f"{base_path}+{compute_cache_key(digests)[:_HASH_SUFFIX_LENGTH]}"
    return InstallPlan(contract, version, path, files, changes, tuple(errors))


def install_runtime(plan: InstallPlan) -> None:
    plan.raise_if_blocked()
    contract = plan.contract
    with _lock_directory(contract.root):
        original_data = read_bytes(contract.file)
        if compute_sha256(original_data) != contract.sha256:
            raise InputError(f"{contract.file}: it changed while the command ran; run the command again")
        updated_data = _update_runtime_table(original_data, plan)
        updated_contract = parse_contract(updated_data, contract.file)
        _create_runtime_directory(plan.files, contract.root / plan.path)
        with _block_termination_signals():
            _replace_file_contents(contract.file, updated_data)
            try:
                pin_runtime(updated_contract)
            except InputError:
                _replace_file_contents(contract.file, original_data)
                raise


def find_stale_runtime_references(plan: InstallPlan) -> dict[Location, str]:
    """Return the lines of build scripts that reference a runtime other than the one in `plan`."""
    runtime = structs.replace(plan.contract.runtime, path=plan.path, version=plan.version)
    contract = structs.replace(plan.contract, runtime=runtime)
    return find_unpinned_runtimes(contract, get_contract_relative_path(contract, plan.path), plan.files)


def _compute_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: compute_sha256(data) for name, data in files.items()}


def _find_content_conflicts(
    version: str, location: str, old_digests: dict[str, str], new_digests: dict[str, str]
) -> Iterator[str]:
    """Yield an error if `version` already exists at `location` with other content."""
    if old_digests and old_digests != new_digests:
        names = sorted(name for name in old_digests | new_digests if old_digests.get(name) != new_digests.get(name))
        yield (
            f"{version} is already {location}, with other content: {format_list(names)}. "
            "Give the new content its own version, or use --replace."
        )


def _get_install_path(contract: Contract, version: str) -> str:
    """Return the contract's runtime path if `version` is its version, or else a sibling path named after `version`."""
    if parse_version(version) == parse_version(contract.runtime.version):
        return contract.runtime.path
    old_path = PurePosixPath(contract.runtime.path)
    old_name = _HASH_SUFFIX_PATTERN.sub("", old_path.name)
    prefix, old_version, suffix = old_name.rpartition(contract.runtime.version.removeprefix("v"))
    if old_version:
        return str(old_path.parent / f"{prefix.removesuffix('v')}{version}{suffix}")
    return str(old_path.parent / f"{old_name}-{version}")


def _update_runtime_table(contract_data: bytes, plan: InstallPlan) -> bytes:
    """Return `contract_data` with the path and version of `plan`, preserving its formatting and byte order mark."""
    document = tomlkit.parse(contract_data.decode("utf-8-sig"))
    runtime = document["runtime"]
    for key, value in (("path", plan.path), ("version", plan.version)):
        if runtime[key] != value:
            runtime[key] = value
    byte_order_mark = codecs.BOM_UTF8 if contract_data.startswith(codecs.BOM_UTF8) else b""
    return byte_order_mark + tomlkit.dumps(document).encode()


def _create_runtime_directory(files: dict[str, bytes], directory: Path) -> None:
    if existing_files := read_runtime_files(directory):
        if existing_files != files:
            raise InputError(f"{directory}: already contains other files; move it away")
        return
    staging_directory = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        write_runtime_files(files, staging_directory)
        with wrap_file_errors(directory, "write"):
            staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_file_contents(file: Path, data: bytes) -> None:
    """Write `data` to `file` atomically if it differs, following a symbolic link and preserving the file's mode."""
    if read_bytes(file) != data:
        mode = stat.S_IMODE(file.stat().st_mode)
        write_atomically(file.resolve(), data, mode)
        file.chmod(mode)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems do not support locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _block_termination_signals() -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
