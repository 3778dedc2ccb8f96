"""Infer compiler flags and libraries from the repository's build command and from the included headers."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from verify.base.files import read_bytes
from verify.onboard.repository_scan import Repository

_SCRIPT_NAME_PATTERN = re.compile(r"(GNU)?[Mm]akefile|[Jj]ustfile|(Docker|Container)file.*|.*\.(mk|sh|ya?ml)")
_COMPILER_PATTERN = re.compile(r"(?<![\w.-])(g?cc|clang|CC)(?![\w.])")
_ASSIGNMENT_PATTERN = re.compile(r"\s*(?:export\s+)?(\w+)\s*[:+?]?=(.*)")
_VARIABLE_PATTERN = re.compile(r"\$[({]?(\w+)[)}]?")
_MAKE_PREREQUISITE_PATTERN = re.compile(r"\$[<^]")
_FLAG_PATTERN = re.compile(
    r"""(?<![^\s"'])(-D\w+(?:=[\w.]+)?|-std=\w+|-O[1-3s]|-Wno-[\w=-]+|-f[\w-]+|-l[\w.+-]+)(?![^\s"';])"""
)
_NON_RELEASE_FLAG_PATTERN = re.compile(r"-fsanitize|--coverage|-fprofile|-fsyntax-only")
_GUARDED_INCLUDE_PATTERN = re.compile(rb"#\s*if(?:def\s+|\s+defined\s*\(?\s*)([A-Z]\w+)\)?\s*#\s*include\s*<([^>]+)>")
_MAX_EXPANSION_DEPTH = 3  # also ends the expansion of a variable that refers to itself
_DEFAULT_OPTIMIZATION_FLAG = "-O2"
_DEFAULT_LIBRARIES = ("pthread", "m")
_LIBRARIES_BY_HEADER = frozendict(
    {
        "curl/curl.h": ("curl",),
        "openssl/ssl.h": ("ssl", "crypto"),
        "openssl/opensslconf.h": ("crypto",),
        "oqs/oqs.h": ("oqs",),
        "sodium.h": ("sodium",),
        "sqlite3.h": ("sqlite3",),
        "uuid/uuid.h": ("uuid",),
        "zlib.h": ("z",),
        "zstd.h": ("zstd",),
        "dlfcn.h": ("dl",),
    }
)


class BuildFlags(Struct, frozen=True):
    cflags: tuple[str, ...]
    libs: tuple[str, ...] = ()
    script_path: str | None = None


def extract_build_flags(repository: Repository, source_path: str) -> BuildFlags:
    """Return the flags of the first build script that compiles `source_path`. No script is executed."""
    scripts = [file for file in repository.files if _SCRIPT_NAME_PATTERN.fullmatch(file.name)]
    for script in sorted(scripts, key=lambda file: len(file.parts)):
        script_text = read_bytes(repository.root / script).decode("utf-8-sig", "replace")
        if flags := _FLAG_PATTERN.findall(_find_compile_command(Path(source_path).name, script_text)):
            return _classify_flags(flags, script.as_posix())
    return BuildFlags((_DEFAULT_OPTIMIZATION_FLAG,))


def infer_libraries(declared_libraries: Iterable[str], preprocessed_source: bytes) -> tuple[str, ...]:
    """Return the libraries to link. A header counts only if the preprocessor read it, not behind a false #if."""
    libraries = list(declared_libraries)
    for header, header_libraries in _LIBRARIES_BY_HEADER.items():
        if _includes_header(preprocessed_source, header):
            libraries += header_libraries
    return tuple(dict.fromkeys((*libraries, *_DEFAULT_LIBRARIES)))


def find_disabled_library_macros(original_source: bytes, preprocessed_source: bytes) -> dict[str, str]:
    """Return each undefined macro that would include a library's header, with that header."""
    header_by_macro = {
        macro.decode(): header.decode(errors="replace")
        for macro, header in _GUARDED_INCLUDE_PATTERN.findall(original_source)
    }
    return {
        macro: header
        for macro, header in header_by_macro.items()
        if _is_library_header(header) and not _includes_header(preprocessed_source, header)
    }


def _is_library_header(header: str) -> bool:
    return header in _LIBRARIES_BY_HEADER or header.startswith("openssl/")


def _includes_header(preprocessed_source: bytes, header: str) -> bool:
    return f'/{header}" 1'.encode() in preprocessed_source  # a line marker with flag 1 starts an included file


def _classify_flags(flags: Sequence[str], script_path: str) -> BuildFlags:
    cflags = list(dict.fromkeys(flag for flag in flags if not flag.startswith("-l")))
    if not any(flag.startswith("-O") for flag in cflags):
        cflags.append(_DEFAULT_OPTIMIZATION_FLAG)
    libraries = tuple(flag.removeprefix("-l") for flag in flags if flag.startswith("-l"))
    return BuildFlags(tuple(cflags), libraries, script_path)


def _find_compile_command(source_name: str, script_text: str) -> str:
    """Return the first release command in `script_text` that compiles `source_name`, or an empty string."""
    joined_lines = re.sub(r"\\\r?\n", " ", script_text).splitlines()
    lines = _expand_variables([line for line in joined_lines if not line.lstrip().startswith("#")])
    for previous_line, line in pairwise(["", *lines]):
        if not _COMPILER_PATTERN.search(line) or _NON_RELEASE_FLAG_PATTERN.search(line):
            continue
        # A make recipe may name its sources only as prerequisites, on the previous line.
        inputs = line + previous_line if _MAKE_PREREQUISITE_PATTERN.search(line) else line
        if source_name in inputs:
            return line
    return ""


def _expand_variables(lines: list[str]) -> list[str]:
    variables = {"CC": "cc"}
    for assignment in filter(None, map(_ASSIGNMENT_PATTERN.fullmatch, lines)):
        name, value = assignment.groups()
        previous_value = variables.get(name, "") if "+=" in assignment[0] else ""
        variables[name] = f"{previous_value} {value}"
    for _ in range(_MAX_EXPANSION_DEPTH):
        lines = [_VARIABLE_PATTERN.sub(lambda match: variables.get(match[1], match[0]), line) for line in lines]
    return lines
