"""Reading and writing the user's files, with errors that name the file."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from verify.base.errors import InputError
from verify.base.lfs import reject_pointer
from verify.base.spill import ByteSource, iter_chunks


@contextmanager
def wrap_file_errors(path: Path, action: str) -> Iterator[None]:
    """Convert an I/O or decoding error on `path` to an InputError. `action` is a verb, such as "read" or "write"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot {action} it: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def read_bytes(path: Path) -> bytes:
    reject_pointer(path)
    with wrap_file_errors(path, "read"):
        return path.read_bytes()


def read_text(path: Path) -> str:
    reject_pointer(path)
    with wrap_file_errors(path, "read"):
        return path.read_text(encoding="utf-8-sig")


def expand_file_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` without duplicates, with each directory replaced by its entries that are not hidden."""
    expanded_paths: list[Path] = []
    for path in paths:
        with wrap_file_errors(path, "read"):
            if not path.is_dir():
                expanded_paths.append(path)
                continue
            entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
        if not entries:
            raise InputError(f"{path}: this directory is empty")
        expanded_paths += entries
    return list(dict.fromkeys(expanded_paths))


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace `path` with `data`. A reader sees the old content or the new, never a partial write."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
    with wrap_file_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(data)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def mirror_ancestors(directory: Path, base: Path) -> Path:
    """Create an empty directory under `base`, from which a path through `..` resolves as it does from `directory`."""
    mirror = base / directory.relative_to(directory.anchor)
    mirror.mkdir(parents=True, exist_ok=True)
    for ancestor, mirrored_ancestor in zip(directory.parents, mirror.parents, strict=False):
        with suppress(PermissionError):
            for entry in ancestor.iterdir():
                if not directory.is_relative_to(entry):
                    (mirrored_ancestor / entry.name).symlink_to(entry)
    return mirror


def compute_sha256(data: ByteSource) -> str:
    digest = hashlib.sha256()
    for chunk in iter_chunks(data):
        digest.update(chunk)
    return digest.hexdigest()
