"""A bounded, content-addressed cache that parallel runs share.

Invariants:
- An entry is written atomically and starts with a digest of its key and payload, so a corrupt entry is a miss.
- A reader copies the entry into memory, so eviction never removes a file that a run is using.
- A cache that cannot be written makes a run slower, and never makes it fail.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from operator import itemgetter
from pathlib import Path

import msgspec
from xxhash import xxh3_128

from verify.base.errors import InputError
from verify.base.files import write_atomically

MAX_CACHE_BYTES = 1 << 30
_DIGEST_BYTES = 16
_MTIME_INDEX = 2  # in a file's fingerprint


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()


def fingerprint_files(paths: Iterable[str]) -> list[tuple[str, int, int, int]]:
    """Return the path, size, mtime and ctime of each of `paths` that exists.

    That detects a replaced tool or library: unlike mtime, ctime cannot be set back.
    """
    fingerprints = []
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            fingerprints.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return fingerprints


@cache
def hash_gate_code() -> str:
    """Hash the code that computes cached values, so that an upgrade or an edit invalidates them."""
    package_directory = Path(__file__).parent.parent
    files: list[Path] = []
    for subpackage in ("build", "csource"):
        files += (package_directory / subpackage).rglob("*.[pch]*")
    return compute_cache_key([file.read_bytes() for file in sorted(files) if "__pycache__" not in file.parts])


def get_default_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/"), ".cache")
    return Path(os.environ.get("VERIFY_SOUL_CACHE") or Path(cache_home, "verify-soul-contract"))


class BuildCache:
    """If `directory` is None, nothing is read or stored."""

    def __init__(self, directory: Path | None, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._directory = directory / "entries-1" if directory else None
        self._max_bytes = max_bytes
        self._has_new_entries = False

    def get_entry[T](self, key: str, value_type: type[T]) -> T | None:
        if self._directory is None:
            return None
        try:
            entry = memoryview((self._directory / key).read_bytes())
        except OSError:
            return None
        payload = entry[_DIGEST_BYTES:]
        if _compute_entry_digest(key, payload) != entry[:_DIGEST_BYTES]:
            return None
        with suppress(OSError):
            os.utime(self._directory / key)  # eviction goes by mtime
        try:
            return msgspec.msgpack.decode(payload, type=value_type)
        except msgspec.DecodeError:  # written by a release whose types differ
            return None

    def put_entry(self, key: str, value: object) -> None:
        if self._directory is not None:
            payload = msgspec.msgpack.encode(value)
            with suppress(InputError):
                write_atomically(self._directory / key, _compute_entry_digest(key, payload) + payload, mode=0o600)
                self._has_new_entries = True

    def get_or_compute[T](self, key: str, value_type: type[T], compute_value: Callable[[], T]) -> T:
        value = self.get_entry(key, value_type)
        if value is None:
            value = compute_value()
            self.put_entry(key, value)
        return value

    def evict_entries(self) -> None:
        """Delete the least recently used entries until the rest fit in `max_bytes`."""
        if self._directory is None or not self._has_new_entries:
            return
        remaining_bytes = self._max_bytes
        with suppress(OSError):
            entries = fingerprint_files(map(str, self._directory.iterdir()))
            entries.sort(key=itemgetter(_MTIME_INDEX), reverse=True)
            for path, size, *_ in entries:
                remaining_bytes -= size
                if remaining_bytes < 0:
                    Path(path).unlink(missing_ok=True)


def _compute_entry_digest(key: str, payload: bytes | memoryview) -> bytes:
    digest = xxh3_128(key.encode())
    digest.update(payload)
    return digest.digest()
