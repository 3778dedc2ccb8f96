"""Finding the lines of build scripts that refer to a runtime other than the pinned one.

Invariants: scripts are read, never executed. A result quotes only the part of a word that identifies the runtime,
since a URL may contain a credential.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from verify.build.scripts import find_build_scripts
from verify.contract.model import Contract
from verify.contract.values import parse_version
from verify.datamodel.result import Location

_RUNTIME_NAME_REGEX = r"(?<![a-z])el[-_]?runtime"
_VERSION_REGEX = r"(latest|v\d+(?:\.\d+)*|\d+(?:\.\d+)+)((?:-?(?:rc|alpha|beta)\.?\d*)?(?:-\d+)?)(?![a-z\d])"
_COMMENT_PATTERN = re.compile(r"(^|\s)(#|//\s).*|^\s*//.*")
# Commands that only print a runtime's name, remove a runtime, or vendor the next one.
_IGNORED_COMMAND_PATTERN = re.compile(
    r"^[\s@-]*((run:|RUN)\s+)?((echo|printf|rm|git rm)\s[^>|]*$|(name:|description:|LABEL\s|message\())"
    r"|verify-soul-contract\s.*\bvendor\s"
)
_ASSIGNMENT_PATTERN = re.compile(
    r"""\s*(?:(?:ARG|ENV|export|readonly|local)\s+|set\()?(\w+)(?:\s*[:?]?=\s*|:\s+|\s+)["']?([^\s"']+?)["']?\)?\s*"""
)
_VARIABLE_PATTERN = re.compile(
    r"\$\{\{\s*env\.(?P<workflow>\w+)\s*\}\}"
    r"|\$\{(?P<braced>\w+)(?::?-(?P<default>[^}]*))?\}"
    r"|\$\((?P<make>\w+)\)"
    r"|\$(?P<bare>\w+)"
)
_WORD_PATTERN = re.compile(r"""[^\s"'=,;()\[\]\\]+""")
_DOWNLOAD_PATTERN = re.compile(
    rf"\w+://(?=[^?$]*{_RUNTIME_NAME_REGEX})[^?$]*/([^/?$]+\.(?:[ch]|tar|tgz|gz|xz|bz2|zip))(\?.*)?", re.IGNORECASE
)
_MAX_WORD_LENGTH = 1024  # bounds the time that the patterns take on a very long line
_C_SUFFIXES = (".c", ".h")


def find_unpinned_runtimes(
    contract: Contract, runtime_directory: str, runtime_files: Mapping[str, bytes]
) -> dict[Location, str]:
    """Return the other runtime that each such line refers to. `runtime_directory` is relative to the contract."""
    pinned_runtime = _PinnedRuntime(contract, runtime_directory, runtime_files)
    references: dict[Location, str] = {}
    for script_path, text in find_build_scripts(contract.root, runtime_directory).items():
        # A script above the contract's directory may build other souls too, so only words with this prefix count.
        depth = PurePosixPath(script_path).parts.count("..")
        soul_prefix = "/".join(contract.root.resolve().parts[-depth:]) + "/" if depth else ""
        words = list(_iter_words(text))
        script_names_pinned = any(pinned_runtime.is_named_in(word) for _, word in words)
        for line_number, word in words:
            if soul_prefix not in word:
                continue
            other_runtime = pinned_runtime.find_other_runtime(
                word.removeprefix(soul_prefix), script_path, script_names_pinned
            )
            if other_runtime:
                references.setdefault(Location(script_path, line_number), other_runtime)
    return references


def _iter_words(text: str) -> Iterator[tuple[int, str]]:
    """Yield each word outside comments, with its line number. An unknown variable expands to "$"."""
    variables: dict[str, str] = {}

    def expand_variable(match: re.Match[str]) -> str:
        name = match["workflow"] or match["braced"] or match["make"] or match["bare"]
        return variables.get(name, match["default"] or "$")

    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = _VARIABLE_PATTERN.sub(expand_variable, _COMMENT_PATTERN.sub("", raw_line))
        if assignment := _ASSIGNMENT_PATTERN.fullmatch(line[:_MAX_WORD_LENGTH]):
            name, value = assignment.groups()
            variables[name] = value
            if re.fullmatch(rf"{_RUNTIME_NAME_REGEX}_(version|tag|ref)", name, re.IGNORECASE):
                yield line_number, f"el_runtime@{value}"
        for command in re.split("&&|;", line):
            if _IGNORED_COMMAND_PATTERN.search(command):
                continue
            for word in _WORD_PATTERN.findall(command):
                yield line_number, word.removeprefix("-I")[:_MAX_WORD_LENGTH]


def _compile_versioned_name_pattern(runtime_directory: str, version: str) -> re.Pattern[str]:
    """Match any version after the runtime's name, or after the text that precedes `version` in `runtime_directory`."""
    prefixes = [rf"{_RUNTIME_NAME_REGEX}[-_/:@]"]
    directory_prefix, version_text, _ = runtime_directory.rpartition(version.removeprefix("v"))
    if version_text and len(directory_prefix) > 1:
        prefixes.append(re.escape(directory_prefix.removesuffix("v")))
    return re.compile(rf"(?:{'|'.join(prefixes)}){_VERSION_REGEX}", re.IGNORECASE)


class _PinnedRuntime:
    def __init__(self, contract: Contract, directory: str, files: Mapping[str, bytes]) -> None:
        self._root = contract.root
        self._files = files
        self._version = contract.runtime.version
        directory = directory.replace("../", "")
        self._directory_pattern = re.compile(rf"(?<![\w.-]){re.escape(directory)}(?![\w.+-])")
        self._versioned_name_pattern = _compile_versioned_name_pattern(directory, self._version)
        source_names = [name for name in files if "/" not in name and name.endswith(_C_SUFFIXES)]
        # A directory that contains one of these files is taken to be a runtime.
        self._marker_names = [name for name in source_names if "runtime" in name.lower()] or source_names
        self._has_different_runtime = cache(self._compare_directory)

    def is_named_in(self, word: str) -> bool:
        return bool(self._directory_pattern.search(word))

    def find_other_runtime(self, word: str, script_path: str, script_names_pinned: bool) -> str | None:
        """Return the other version, the download or the directory that `word` refers to, if any."""
        if other_version := self._find_other_version(word):
            return other_version
        if download := _DOWNLOAD_PATTERN.fullmatch(word):
            if self._version.removeprefix("v") in word:
                return None
            return f"a download of {download[1]}"
        if "://" in word:
            return None
        return self._find_other_directory(word, script_path, script_names_pinned)

    def _find_other_version(self, word: str) -> str | None:
        match = self._versioned_name_pattern.search(word)
        if match is None or self.is_named_in(word):
            return None
        with suppress(ValueError):
            if parse_version(match[1] + match[2]) == parse_version(self._version):
                return None
        return match[0]

    def _find_other_directory(self, word: str, script_path: str, script_names_pinned: bool) -> str | None:
        directory, file_name = os.path.split(word)
        if file_name not in self._files:
            directory = word
        if not any(map(str.isalpha, directory)):
            return None
        literal_directory = directory.removeprefix("$/")
        # The script may run in the contract's directory or in its own.
        base_directories = (".", PurePosixPath(script_path).parent)
        candidates = {os.path.normpath(PurePosixPath(base, literal_directory)) for base in base_directories}
        if any(map(self._has_different_runtime, candidates)):
            return literal_directory
        if file_name not in self._marker_names or script_names_pinned or "$" in word:
            return None
        return directory if all(map(self._is_missing_external_path, candidates)) else None

    def _is_missing_external_path(self, path: str) -> bool:
        return path.startswith(("../", "/")) and not os.access(self._root / path, os.F_OK)

    def _compare_directory(self, path: str) -> bool:
        """Return whether `path` is a runtime with a C file that differs from the pinned file of the same name."""
        directory = self._root / path
        with suppress(OSError, ValueError):
            if not directory.is_dir() or not any((directory / name).is_file() for name in self._marker_names):
                return False
            for name, pinned_content in self._files.items():
                file = directory / name
                if name.endswith(_C_SUFFIXES) and file.is_file() and file.read_bytes() != pinned_content:
                    return True
        return False
