"""Byte strings that a run keeps and seldom reads. Large ones are spilled to an unlinked temporary file."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

_MAX_IN_MEMORY_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 20


class FileBackedBytes:
    """An immutable byte string that is stored in a temporary file."""

    def __init__(self, data: bytes) -> None:
        self._size = len(data)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(data)
        self._file.flush()

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return self.read_range(0, self._size)

    def read_range(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)


type ByteSource = bytes | FileBackedBytes  # `len` and `bytes` accept both


def spill_if_large(data: bytes) -> ByteSource:
    return FileBackedBytes(data) if len(data) > _MAX_IN_MEMORY_BYTES else data


def iter_chunks(data: ByteSource) -> Iterator[bytes]:
    if isinstance(data, bytes):
        return iter([data])
    return (data.read_range(start, _CHUNK_BYTES) for start in range(0, len(data), _CHUNK_BYTES))


def write_byte_source(file: Path, data: ByteSource) -> None:
    with file.open("wb") as stream:
        stream.writelines(iter_chunks(data))
