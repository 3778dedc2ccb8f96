"""Reject a signing key that the sandbox cannot hide from the compiler or the soul."""

import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from verify.base.errors import InputError
from verify.base.files import expand_file_paths, read_bytes
from verify.base.lfs import LfsPointerError, read_pointer
from verify.contract.lock import read_runtime_files
from verify.contract.model import Contract
from verify.sandbox.interface import SYSTEM_PATHS

_REMEDY = "Keep the key in its own directory, outside the repository."


def validate_key_isolation(key: Path | None, contract: Contract, snapshots: Sequence[Path]) -> Path | None:
    """Return the resolved path of `key` for the sandbox to hide. Raise InputError if hiding it is not enough.

    Return None if `key` is None or not a regular file, such as a pipe.
    """
    if key is None:
        return None
    key_file = key.resolve()
    if not key_file.is_file():
        return None
    if key_file.stat().st_nlink > 1:
        raise InputError(f"{key}: the key has another hard link, by which the compiler could read it. {_REMEDY}")
    python_directories = (Path(sys.base_prefix, "lib"), Path(sysconfig.get_path("stdlib")))
    for directory in (*SYSTEM_PATHS, *python_directories):
        if key_file.is_relative_to(directory.resolve()):
            raise InputError(f"{key}: the sandbox exposes {directory} to the soul, which could read the key. {_REMEDY}")
    key_fragment = _read_key_fragment(key_file)
    for path, content in _read_exposed_files(contract, snapshots):
        if key_fragment in content:
            raise InputError(f"{path}: it contains the signing key, and the compiler or the soul reads it. {_REMEDY}")
    return key_file


def _read_key_fragment(key_file: Path) -> bytes:
    """Return the last full line of the PEM body. The first lines can be the same in every key of one type."""
    body_lines = [line.strip() for line in read_bytes(key_file).splitlines() if b"-----" not in line]
    return max(reversed(body_lines), key=len)


def _read_exposed_files(contract: Contract, snapshots: Sequence[Path]) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of each input that the gate passes to the compiler or the soul."""
    relative_paths = (contract.soul.source, contract.store.snapshot, *contract.boot.files.values())
    contract_inputs = [contract.root / path for path in relative_paths if path]
    for file in (contract.file, *contract_inputs, *expand_file_paths(snapshots)):
        if file and file.is_file() and not read_pointer(file):
            yield file, read_bytes(file)
    runtime_directory = contract.root / contract.runtime.path
    with suppress(LfsPointerError):  # the gate reports this error, and stops before any tool runs
        for name, content in read_runtime_files(runtime_directory).items():
            yield runtime_directory / name, content
