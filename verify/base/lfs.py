"""Git LFS pointers: the text that replaces a file's content in a commit, or in a checkout that has not fetched it."""

import hashlib
import re
from pathlib import Path

from msgspec import Struct

from verify.base.errors import InputError

MAX_POINTER_BYTES = 1024  # the Git LFS specification requires a pointer to be smaller
_POINTER_PATTERN = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n"
    rb"(?:ext-\d\S* sha256:[0-9a-f]{64}\r?\n)*"
    rb"oid sha256:(?P<oid>[0-9a-f]{64})\r?\n"
    rb"size (?P<size>\d+)\s*"
)


class LfsPointerError(InputError):
    """`path` contains a pointer instead of its content."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path}: this is a Git LFS pointer, and its content was not fetched; "
            "run `git lfs install && git lfs pull`, or give actions/checkout `lfs: true`"
        )
        self.path = path


class Pointer(Struct, frozen=True):
    oid: str  # the SHA-256 of the content
    size: int

    def matches_file(self, path: Path) -> bool:
        try:
            if not path.is_file() or path.stat().st_size != self.size:
                return False
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest() == self.oid
        except OSError:
            return False


def parse_pointer(data: bytes) -> Pointer | None:
    if len(data) >= MAX_POINTER_BYTES:
        return None
    match = _POINTER_PATTERN.fullmatch(data)
    if match is None:
        return None
    return Pointer(match["oid"].decode(), int(match["size"]))


def read_pointer(path: Path) -> Pointer | None:
    """Return None unless `path` is a readable regular file that contains a pointer."""
    try:
        if path.is_file() and path.stat().st_size < MAX_POINTER_BYTES:
            return parse_pointer(path.read_bytes())
    except OSError:
        return None
    return None


def reject_pointer(path: Path) -> None:
    if read_pointer(path):
        raise LfsPointerError(path)


def describe_missing_object(name: str, commit: str) -> str:
    return (
        f"{name} is stored in Git LFS, and this clone lacks its object for that revision; "
        f"run `git lfs fetch origin {commit}`"
    )
