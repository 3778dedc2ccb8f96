"""The files that a soul owns, which persist from one boot of a trial to the next.

A `sandbox_path` is a path as the soul sees it. The soul may have replaced the file there with anything, so reads follow
no symbolic link out of the sandbox and accept only regular files of a bounded size.
"""

import errno
import os
import stat
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from verify.base.spill import ByteSource, spill_if_large, write_byte_source
from verify.contract.values import substitute_placeholders
from verify.datamodel.history import StoreDump
from verify.datamodel.trial import InitialState
from verify.runner.soul_build import SoulBuild
from verify.sandbox.interface import Workspace
from verify.store.snapshot import MAX_SNAPSHOT_BYTES, Store, StoreParseError, compute_fast_digest, parse_store

# Parsing holds the GIL anyway, so parsing one store at a time costs no time and saves memory.
_PARSE_LOCK = threading.Lock()
_MAX_FILE_BYTES = 2 * MAX_SNAPSHOT_BYTES  # a soul may save a store in a longer form than it loaded
_HASH_CHUNK_BYTES = 1 << 18
_SYMLINK_ESCAPE_MESSAGE = "it is a symbolic link to a path outside the sandbox"


class HomeDirectory:
    def __init__(self, soul_build: SoulBuild, initial_state: InitialState, pool_key: str = "boots") -> None:
        """Acquire a workspace from the pool for `pool_key`, and write the fixtures and the initial store to it."""
        self._initial_state = initial_state
        self._needs_release = not soul_build.keeps_directories
        self._workspace_pool = soul_build.sandbox.workspace_pool
        declared_store_path = soul_build.contract.store.path
        variant_store_paths = [variant.contract.store.path for variant in soul_build.variants.values()]
        absolute_directories = _list_absolute_parents([declared_store_path, *variant_store_paths, *soul_build.fixtures])
        self.workspace: Workspace = soul_build.sandbox.acquire_workspace(absolute_directories, pool_key)
        self.store_path = self._resolve_path(declared_store_path)
        self._stores_by_digest = {initial_state.digest: initial_state.store} if initial_state.store.nodes else {}
        self._parsed_sizes = {len(initial_state.data or b"")}
        self._fixture_paths: dict[str, str] = {}
        for name, data in soul_build.fixtures.items():
            self._prepare_file(name, data)
            if self._resolve_path(name) != self.store_path:
                self._fixture_paths[name] = self._resolve_path(name)
        self._prepare_file(declared_store_path, initial_state.data)
        for path in variant_store_paths:
            self._prepare_file(path, None)

    def switch_build(self, soul_build: SoulBuild) -> None:
        """Set `store_path` for `soul_build`, since another release may keep its store at another path."""
        self.store_path = self._resolve_path(soul_build.contract.store.path)

    def release_workspace(self) -> None:
        if self._needs_release:
            self._needs_release = False
            self._workspace_pool.release_workspace(self.workspace)

    def read_store_dump(self, sandbox_path: str, keep_data: bool = False) -> StoreDump:
        """Read a store's file. Content that was read before is not parsed again, and is loaded only for `keep_data`."""
        try:
            with self._open_file(sandbox_path) as file:
                if not file:
                    return StoreDump(Store())
                if not keep_data and os.fstat(file.fileno()).st_size in self._parsed_sizes:
                    digest = _hash_file(file)
                    if digest in self._stores_by_digest:
                        return StoreDump(self._stores_by_digest[digest], digest)
                with _PARSE_LOCK:
                    file.seek(0)
                    return self._parse_store_dump(file.read(), keep_data)
        except StoreParseError as error:
            return StoreDump(None, digest=str(error), error=str(error), is_corrupt=True)

    def read_fixtures(self) -> dict[str, bytes | None]:
        """Return each fixture's content by its name in the contract, or None if it is missing or unreadable."""
        contents: dict[str, bytes | None] = dict.fromkeys(self._fixture_paths)
        for name, sandbox_path in self._fixture_paths.items():
            with suppress(StoreParseError):
                contents[name] = self.read_file(sandbox_path)
        return contents

    def hash_other_files(self) -> frozenset[str]:
        """Return the digests of the non-empty files, other than the store and fixtures, that might hold memories."""
        digests = set()
        for path in map(Path, self._list_other_files()):
            with suppress(OSError):
                status = path.lstat()
                size = status.st_size if stat.S_ISREG(status.st_mode) else 0
                if size > _MAX_FILE_BYTES:
                    digests.add(str(path))
                elif size:
                    with path.open("rb") as file:
                        digests.add(_hash_file(file))
        return frozenset(digests)

    def get_store_fingerprint(self) -> tuple[int, ...]:
        """Return a value that changes with each save of the store."""
        try:
            status = self.workspace.get_host_path(self.store_path).lstat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read_file(self, sandbox_path: str) -> bytes | None:
        """Return the file's content, or None if it does not exist."""
        with self._open_file(sandbox_path) as file:
            return file.read() if file else None

    def _prepare_file(self, declared_path: str, data: ByteSource | None) -> None:
        """Create the parent directory of `declared_path`, and the file itself unless `data` is None."""
        host_path = self.workspace.get_host_path(self._resolve_path(declared_path))
        host_path.parent.mkdir(parents=True, exist_ok=True)
        if data is not None:
            write_byte_source(host_path, data)

    def _parse_store_dump(self, data: bytes, keep_data: bool) -> StoreDump:
        digest = compute_fast_digest([data])
        if digest not in self._stores_by_digest:
            try:
                self._stores_by_digest[digest] = parse_store(data, self._initial_state.store)
            except StoreParseError as error:
                return StoreDump(None, digest, str(error), error.is_truncated, data if keep_data else None)
            self._parsed_sizes.add(len(data))
        return StoreDump(self._stores_by_digest[digest], digest, data=spill_if_large(data) if keep_data else None)

    def _list_other_files(self) -> set[str]:
        """Return the host paths of the other files under the home directory and the store's directory."""
        get_host_path = self.workspace.get_host_path
        host_paths: set[str] = set()
        for root in {get_host_path(self.workspace.home_path), get_host_path(self.store_path).parent}:
            for parent, _, names in os.walk(root):
                host_paths.update(f"{parent}/{name}" for name in names)
        return host_paths - {str(get_host_path(path)) for path in (self.store_path, *self._fixture_paths.values())}

    def _open_file(self, sandbox_path: str) -> AbstractContextManager[BinaryIO | None]:
        """Open the file, or give None if it does not exist. Raise StoreParseError if it is not safe to read."""
        try:
            with self.workspace.open_path_handle(self._follow_symlink(sandbox_path)) as handle_path:
                if not handle_path:
                    raise StoreParseError(_SYMLINK_ESCAPE_MESSAGE)
                status = os.stat(handle_path)  # noqa: PTH116
                if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
                    raise StoreParseError(f"it is not a regular file of at most {_MAX_FILE_BYTES:,} bytes")
                return open(handle_path, "rb", buffering=0)  # noqa: PTH123
        except FileNotFoundError, NotADirectoryError:
            return nullcontext()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.ELOOP):
                raise
            raise StoreParseError(f"it cannot be read: {error.strerror}") from error

    def _follow_symlink(self, sandbox_path: str) -> Path:
        """Return the host path of `sandbox_path`, or of its target in the sandbox if it is a symbolic link."""
        host_path = self.workspace.get_host_path(sandbox_path)
        if not host_path.is_symlink():
            return host_path
        target = os.path.normpath(PurePosixPath(sandbox_path).parent / host_path.readlink())
        if not self.workspace.is_mounted_path(target):
            raise StoreParseError(_SYMLINK_ESCAPE_MESSAGE)
        return self.workspace.get_host_path(target)

    def _resolve_path(self, declared_path: str) -> str:
        """Return the absolute sandbox path for a path in the contract."""
        home_path = self.workspace.home_path
        expanded_path = substitute_placeholders(declared_path.removeprefix("~/"), {"home": home_path})
        return str(PurePosixPath(home_path, expanded_path))


def _list_absolute_parents(declared_paths: list[str]) -> list[str]:
    return sorted({str(PurePosixPath(path).parent) for path in declared_paths if path.startswith("/")})


def _hash_file(file: BinaryIO) -> str:
    return compute_fast_digest(iter(partial(file.read, _HASH_CHUNK_BYTES), b""))
