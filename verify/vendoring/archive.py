"""Read a tar or zip archive into memory. Nothing is extracted, so no entry controls where a file is written."""

import bz2
import gzip
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any, NamedTuple

from verify.base.errors import InputError
from verify.contract.lock import MAX_RUNTIME_FILE_COUNT

MAX_ARCHIVE_BYTES = 256 << 20  # applies to both the compressed and the decompressed size
_ZIP_MAGIC = b"PK"
_ZIP_MODE_SHIFT = 16  # the Unix file mode is in the upper half of an entry's external attributes
_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_CORRUPT_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


class _ArchiveEntry(NamedTuple):
    name: str
    size: int
    open_stream: Callable[[], IO[bytes] | None] | None  # None for a link or a device


def read_archive(data: bytes, archive_name: str) -> dict[str, bytes | None]:
    """Return the contents of each entry by relative path, with None for an entry that is not a regular file."""
    files: dict[str, bytes | None] = {}
    total_size = 0
    iter_entries = _iter_zip_entries if data.startswith(_ZIP_MAGIC) else _iter_tar_entries
    try:
        for entry in iter_entries(data, archive_name):
            path = _normalize_entry_path(entry.name, archive_name)
            if path in files:
                raise InputError(f"{archive_name}: it contains {path} twice")
            if len(files) == MAX_RUNTIME_FILE_COUNT:
                raise InputError(f"{archive_name}: it contains more than {MAX_RUNTIME_FILE_COUNT:,} files")
            total_size += entry.size
            _require_size_within_limit(total_size, archive_name)
            stream = entry.open_stream() if entry.open_stream else None
            files[path] = stream.read(entry.size) if stream else None
    except _CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(
            f"{archive_name}: not a complete tar (plain, gzip, bzip2 or xz) or zip archive: {error}"
        ) from error
    return files


def _normalize_entry_path(entry_name: str, archive_name: str) -> str:
    path = PureWindowsPath(entry_name)  # it recognizes both path separators, and drive letters
    if path.anchor or ".." in path.parts or not path.parts:
        raise InputError(f"{archive_name}: the entry {entry_name!r} is outside the archive's root directory")
    return str(PurePosixPath(*path.parts))


def _iter_tar_entries(data: bytes, archive_name: str) -> Iterator[_ArchiveEntry]:
    # Decompress first, within the size limit, because tarfile reads a header of any size.
    data = _decompress_tar(data)
    _require_size_within_limit(len(data), archive_name)
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            if not member.isdir():
                open_stream = partial(archive.extractfile, member) if member.isfile() else None
                yield _ArchiveEntry(member.name, member.size, open_stream)
        # tarfile treats a missing or corrupt header as the end of the archive, so require the end-of-archive block.
        if data[archive.offset : archive.offset + tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is truncated")


def _decompress_tar(data: bytes) -> bytes:
    """Return at most MAX_ARCHIVE_BYTES + 1 decompressed bytes, or `data` itself if it is not compressed."""
    for magic, open_decompressor in _DECOMPRESSORS_BY_MAGIC.items():
        if data.startswith(magic):
            with open_decompressor(io.BytesIO(data)) as stream:
                decompressed_data: bytes = stream.read(MAX_ARCHIVE_BYTES + 1)
            return decompressed_data
    return data


def _iter_zip_entries(data: bytes, archive_name: str) -> Iterator[_ArchiveEntry]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            # zipfile bounds the decompressed size only for these two methods.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(
                    f"{archive_name}: {member.filename} is not stored or deflated; zip it again with the defaults"
                )
            if not member.filename.endswith(("/", "\\")):
                is_regular_file = stat.S_IFMT(member.external_attr >> _ZIP_MODE_SHIFT) in (0, stat.S_IFREG)
                open_stream = partial(archive.open, member) if is_regular_file else None
                yield _ArchiveEntry(member.filename, member.file_size, open_stream)


def _require_size_within_limit(size: int, archive_name: str) -> None:
    if size > MAX_ARCHIVE_BYTES:
        raise InputError(f"{archive_name}: it decompresses to more than {MAX_ARCHIVE_BYTES >> 20} MiB")
