"""Finding the scripts that build or ship a soul outside the gate: shell, make, Docker and CI files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from verify.base.git import list_unignored_files
from verify.contract import CONTRACT_FILENAME

_MAX_SCRIPT_BYTES = 1 << 20
_CI_DIRECTORIES = (".github", ".gitea", ".forgejo", ".circleci", ".ci")
_SCRIPT_NAME_PATTERN = re.compile(
    r"(.*\.)?(docker|container|make|gnumake|just|jenkins|earth)file([._-].*)?"
    r"|.*\.(sh|bash|mk|cmake|nix|bazel|bzl|ya?ml)|cmakelists\.txt|meson\.build|build\.(zig|py|ninja)",
    re.IGNORECASE,
)
# Documentation and backup files.
_EXCLUDED_FILE_PATTERN = re.compile(
    r".*\.(md|rst|adoc|bak|orig|old)|(change(log|s)|history|news|release[-_]?notes)\b.*", re.IGNORECASE
)
_SHELL_SHEBANG_PATTERN = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
# Documentation, third-party code, test data, a copy of this tool, and hidden directories.
_EXCLUDED_DIRECTORY_PATTERN = re.compile(
    r"docs?|changelog.*|node_modules|venv|testdata|fixtures|verify-soul-contract|\.(?!\.$).*"
)


def find_build_scripts(root: Path, runtime_directory: str) -> dict[str, str]:
    """Return each script's text by its path relative to `root`. Scripts at the repository's root are included."""
    paths = list_unignored_files(root, ".", ":(top,glob)*", *(f":(top){name}" for name in _CI_DIRECTORIES))
    if all(path.startswith("../") for path in paths):  # git lists nothing under `root`
        paths += _walk_files(root)
    excluded_prefixes = (f"{runtime_directory}/", *_find_nested_soul_directories(paths))
    scripts = {}
    for path in sorted(paths):
        if path.startswith(excluded_prefixes):
            continue
        content = _read_script(root, path)
        if content:
            scripts[path] = content.decode("utf-8-sig", "replace")
    return scripts


def _find_nested_soul_directories(paths: list[str]) -> Iterator[str]:
    for path in paths:
        if path.endswith(f"/{CONTRACT_FILENAME}") and not path.startswith("../"):
            yield path.removesuffix(CONTRACT_FILENAME)


def _read_script(root: Path, path: str) -> bytes:
    """Return the content of `path`, or b"" if it is not a build script."""
    directory, _, file_name = path.rpartition("/")
    has_script_name = _SCRIPT_NAME_PATTERN.fullmatch(file_name)
    if not has_script_name and "." in file_name:
        return b""
    if _EXCLUDED_FILE_PATTERN.fullmatch(file_name):
        return b""
    if not all(map(_is_searched_directory, PurePosixPath(directory).parts)):
        return b""
    content = _read_text_prefix(root / path)
    if has_script_name or _SHELL_SHEBANG_PATTERN.match(content):
        return content
    return b""


def _is_searched_directory(name: str) -> bool:
    return name in _CI_DIRECTORIES or not _EXCLUDED_DIRECTORY_PATTERN.fullmatch(name)


def _walk_files(root: Path) -> Iterator[str]:
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = filter(_is_searched_directory, subdirectories)
        relative_directory = os.path.relpath(directory, root)
        for name in file_names:
            yield name if relative_directory == "." else f"{relative_directory}/{name}"


def _read_text_prefix(file: Path) -> bytes:
    """Return up to _MAX_SCRIPT_BYTES of `file`, or b"" if it is binary, unreadable or not a regular file."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                if b"\0" not in stream.peek():
                    return stream.read(_MAX_SCRIPT_BYTES)
    return b""
