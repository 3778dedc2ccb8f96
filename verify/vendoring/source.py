"""Read the files of a runtime from a directory, an archive or a URL."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from verify.base.errors import InputError, RefusedError
from verify.base.files import compute_sha256, read_bytes, wrap_file_errors
from verify.base.text import format_list
from verify.build.source_facts import RUNTIME_SOURCE_FILENAME
from verify.contract.lock import read_runtime_files
from verify.vendoring.archive import MAX_ARCHIVE_BYTES, read_archive
lazy from verify.vendoring.download import download_archive, redact_url

# Git and macOS metadata. Git would not commit it unchanged, so a lock that pinned it would fail on other machines.
_IGNORED_PATH_PATTERN = re.compile(r"(^|/)(\.git|__MACOSX|\.DS_Store|\._[^/]*)(/|$)")


def read_runtime_source(source: str, digest: str | None) -> dict[str, bytes]:
    """Return the runtime's files by relative path. `digest` is the expected SHA-256 of an archive or a download."""
    if digest is not None and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise InputError("--sha256 takes 64 hexadecimal digits")
    if re.match(r"\w+://", source):
        source_name = redact_url(source)
        _validate_url(source, source_name, digest)
        data = download_archive(source)
    elif Path(source).is_dir():
        if digest:
            raise InputError(f"{source}: a directory has no SHA-256; --sha256 is for an archive or a URL")
        return _read_runtime_directory(Path(source))
    else:
        source_name = source
        data = _read_archive_file(source)
    if digest and compute_sha256(data) != digest.lower():
        raise RefusedError(f"{source_name}: its SHA-256 is {compute_sha256(data)}, not {digest.lower()}")
    return _extract_runtime(data, source_name)


def _validate_url(url: str, redacted_url: str, digest: str | None) -> None:
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"{redacted_url}: only http and https URLs can be fetched")
    url_path = re.sub("^.*?://[^/]*", "", redacted_url)
    if re.search(r"[/_-]latest([/.]|$)", url_path, re.IGNORECASE):
        raise InputError(f'{redacted_url}: "latest" changes over time; give the URL of one release')
    if not digest:
        raise InputError(f"{redacted_url}: a URL needs --sha256, the digest that its publisher gives for the archive")


def _read_archive_file(source: str) -> bytes:
    file = Path(source)
    with wrap_file_errors(file, "read"):
        if file.stat().st_size > MAX_ARCHIVE_BYTES or not file.is_file():
            raise InputError(f"{source}: an archive must be a regular file of at most {MAX_ARCHIVE_BYTES >> 20} MiB")
    return read_bytes(file)


def _extract_runtime(archive_data: bytes, source_name: str) -> dict[str, bytes]:
    entries = read_archive(archive_data, source_name)
    prefix = _find_runtime_prefix([path for path in entries if not _IGNORED_PATH_PATTERN.search(path)], source_name)
    runtime_entries = {path.removeprefix(prefix): data for path, data in entries.items() if path.startswith(prefix)}
    return _select_regular_files(runtime_entries, source_name)


def _read_runtime_directory(directory: Path) -> dict[str, bytes]:
    with wrap_file_errors(directory, "read"):
        c_paths = [file.relative_to(directory).as_posix() for file in directory.rglob("*.c")]
    prefix = _find_runtime_prefix(c_paths, str(directory))
    return _select_regular_files(read_runtime_files(directory / prefix), str(directory))


def _find_runtime_prefix(paths: Collection[str], source_name: str) -> str:
    """Return the runtime's directory as a path prefix: the outermost with el_runtime.c or, if none has it, any C."""
    directories = _find_candidate_directories(paths)
    if not directories:
        raise InputError(f"{source_name}: no runtime here: it contains no {RUNTIME_SOURCE_FILENAME} or other C file")
    if PurePosixPath() in directories:
        return ""
    outermost_directory = min(directories, key=lambda directory: len(directory.parts))
    if not all(directory.is_relative_to(outermost_directory) for directory in directories):
        names = format_list(sorted(map(str, directories)))
        raise InputError(f"{source_name}: it contains several runtimes ({names}); give the directory of one")
    return f"{outermost_directory}/"


def _find_candidate_directories(paths: Collection[str]) -> set[PurePosixPath]:
    c_files = [PurePosixPath(path) for path in paths if path.endswith(".c")]
    if runtime_directories := {file.parent for file in c_files if file.name == RUNTIME_SOURCE_FILENAME}:
        return runtime_directories
    return {file.parent for file in c_files}


def _select_regular_files(entries: Mapping[str, bytes | None], source_name: str) -> dict[str, bytes]:
    """Return `entries` without the ignored paths. Raise InputError for an entry that cannot be written and pinned."""
    files = {}
    for path, data in sorted(entries.items()):
        if _IGNORED_PATH_PATTERN.search(path):
            continue
        if data is None:
            raise InputError(
                f"{source_name}: {path} is a link or a device; a runtime's archive may contain only regular files"
            )
        if not path.isprintable():
            raise InputError(f"{source_name}: the name {path!r} is not printable UTF-8, so it cannot be pinned")
        if any(str(parent) in entries for parent in PurePosixPath(path).parents):
            raise InputError(f"{source_name}: a parent of {path} is not a directory")
        files[path] = data
    return files
