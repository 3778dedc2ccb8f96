"""`soul-contract.lock`: the runtime's version, the SHA-256 of each of its files, and zig's version if it is used."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_bytes, read_text, write_atomically
from verify.contract.decode import decode_toml
from verify.contract.model import Contract, TomlTable
from verify.contract.values import parse_version
lazy from verify.contract.ziglang import find_ziglang_installation

MAX_RUNTIME_FILE_COUNT = 10_000  # far more than a runtime has; it stops the walk of a wrong directory


class Lock(TomlTable, frozen=True):
    format: Literal[1]
    version: str
    files: Annotated[dict[str, Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]], Meta(min_length=1)]
    ziglang: str | None = None

    def __post_init__(self) -> None:
        parse_version(self.version)
        if self.ziglang:
            parse_version(self.ziglang)


def read_runtime_files(directory: Path) -> dict[str, bytes]:
    """Return the contents of every file under `directory` by relative path, following symbolic links."""
    files: dict[str, bytes] = {}
    for parent, _, names in os.walk(directory, followlinks=True, onerror=_raise_unless_missing):
        for name in names:
            file = Path(parent, name)
            relative_path = file.relative_to(directory).as_posix()
            if len(files) == MAX_RUNTIME_FILE_COUNT:
                raise InputError(f"{directory}: a runtime may have at most {MAX_RUNTIME_FILE_COUNT:,} files")
            if not file.is_file():
                raise InputError(f"{file}: not a regular file, so it cannot be pinned")
            if not relative_path.isprintable():
                raise InputError(f"{file}: its name is not printable UTF-8, so it cannot be pinned; rename it")
            files[relative_path] = read_bytes(file)
    return dict(sorted(files.items()))


def _raise_unless_missing(error: OSError) -> None:
    """Raise InputError for a directory that exists but cannot be listed: the compiler may still open a header in it."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise InputError(f"{error.filename}: cannot read it: {error.strerror}") from error


def get_ziglang_version(contract: Contract) -> str | None:
    """Return the version of ziglang that would build `contract`, or None if its toolchain is not zig."""
    if contract.build.toolchain != "zig":
        return None
    _, version = find_ziglang_installation(contract.file)
    return version


def create_lock(directory: Path, version: str, ziglang: str | None = None) -> Lock:
    files = read_runtime_files(directory)
    if not any(name.endswith(".c") for name in files):
        raise InputError(f"{directory}: no runtime here; [runtime] path must name the directory of its C source")
    digests = {name: compute_sha256(data) for name, data in files.items()}
    return Lock(format=1, version=version, files=digests, ziglang=ziglang)


def load_lock(file: Path) -> Lock | None:
    return decode_toml(read_text(file), Lock, file) if file.exists() else None


def render_lock(lock: Lock) -> bytes:
    lines = [
        "# Written by `verify-soul-contract pin`. Commit it, and review each change as you would the runtime's.",
        f"format = {lock.format}",
        f"version = {_quote_string(lock.version)}",
    ]
    if lock.ziglang:
        lines.append(f"ziglang = {_quote_string(lock.ziglang)}")
    lines += ["", "[files]"]
    lines += [f'{_quote_string(name)} = "{digest}"' for name, digest in lock.files.items()]
    return ("\n".join(lines) + "\n").encode(errors="replace")


def pin_runtime(contract: Contract) -> Lock:
    lock = create_lock(contract.root / contract.runtime.path, contract.runtime.version, get_ziglang_version(contract))
    write_atomically(contract.lock_file, render_lock(lock))
    return lock


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
