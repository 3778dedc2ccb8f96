"""Find the soul, its runtime and its data in a repository. If there are several candidates, the user chooses."""

import os
import re
from contextlib import suppress
from pathlib import Path

from verify.base.errors import InputError
from verify.base.files import read_bytes
from verify.base.lfs import reject_pointer
from verify.base.text import format_list
from verify.build.source_facts import RUNTIME_SOURCE_FILENAME
from verify.contract.values import parse_version
from verify.store.snapshot import read_snapshot

MAX_FILE_COUNT = 200_000  # more suggests that init was run in the wrong directory
_SKIPPED_DIRECTORY_NAMES = {".git", ".hg", ".cache", "node_modules", "__pycache__"}
_RUNTIME_HEADER_FILENAME = "el_runtime.h"
_MAX_HEADER_LINE_COUNT = 60  # a file states its own version near its top
_VERSION_PATTERN = re.compile(r"(?<![\w.])v?\d+\.\d+(?:\.\d+)*(?:-(?:\d+|(?:rc|alpha|beta)\.?\d*))?(?!\w)")
_VERSION_LINE_PATTERN = re.compile(r"#\s*define\s+EL_(RUNTIME_)?VERSION\w*\s|\bel[-_ ]runtime\b", re.IGNORECASE)
_SNAPSHOT_NAME_PATTERN = re.compile(r"(.*[-_.])?(snapshot|engram|corpus)([-_.].*)?\.json")
_MAX_SNAPSHOT_CANDIDATE_COUNT = 8  # each is parsed, and may be large


class Repository:
    """The files under `root`. Returned paths are relative to `root`, with `/` as the separator."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []
        for parent, directory_names, file_names in os.walk(root):
            directory_names[:] = sorted(name for name in directory_names if not _is_skipped(Path(parent, name)))
            paths = (Path(parent, name) for name in sorted(file_names))
            self.files += [path.relative_to(root) for path in paths if path.is_file()]
            if len(self.files) > MAX_FILE_COUNT:
                raise InputError(f"{root}: more than {MAX_FILE_COUNT:,} files; run init in the soul's own directory")

    def get_relative_path(self, path: Path) -> str:
        return os.path.relpath(path.absolute(), self.root)

    def find_runtime_directory(self) -> str:
        directories = [file.parent for file in self.files if file.name == RUNTIME_SOURCE_FILENAME]
        return self._require_unique(directories, f"directory with {RUNTIME_SOURCE_FILENAME}", "--runtime DIR")

    def find_soul_source(self, runtime_directory: str) -> str:
        """Return dist/soul.c, or else the only soul.c, or else the only C program that includes the runtime."""
        sources = [file for file in self.files if file.suffix == ".c" and not file.is_relative_to(runtime_directory)]
        if Path("dist/soul.c") in sources:
            return "dist/soul.c"
        candidates = [file for file in sources if file.name == "soul.c"]
        if not candidates:
            candidates = [file for file in sources if _is_soul_program(read_bytes(self.root / file))]
        description = f"C file that has main and includes {_RUNTIME_HEADER_FILENAME}"
        return self._require_unique(candidates, description, "--soul FILE")

    def detect_runtime_version(self, runtime_directory: str) -> str | None:
        """Return the first valid version in the directory's name, its VERSION file, its header or its source."""
        directory = self.root / runtime_directory
        texts = [directory.resolve().name, *_read_first_lines(directory / "VERSION")]
        for file_name in (_RUNTIME_HEADER_FILENAME, RUNTIME_SOURCE_FILENAME):
            texts += filter(_VERSION_LINE_PATTERN.search, _read_first_lines(directory / file_name))
        for text in texts:
            for match in _VERSION_PATTERN.finditer(text):
                with suppress(ValueError):
                    parse_version(match[0])
                    return match[0]
        return None

    def find_snapshots(self) -> list[str]:
        """Return the files that are named like a snapshot and contain a store with at least one node."""
        candidates = [file for file in self.files if _SNAPSHOT_NAME_PATTERN.fullmatch(file.name)]
        snapshots = []
        for file in candidates[:_MAX_SNAPSHOT_CANDIDATE_COUNT]:
            reject_pointer(self.root / file)
            with suppress(InputError):
                _, store = read_snapshot(self.root / file)
                if store.nodes:
                    snapshots.append(file.as_posix())
        return snapshots

    def find_fixture(self, name: str) -> str | None:
        """Return the only file called `name`, or else the only example or sample of it."""
        candidates = [file for file in self.files if file.name == name]
        if not candidates:
            example_names = []
            for marker in ("example", "sample"):
                example_names += [f"{Path(name).stem}.{marker}{Path(name).suffix}", f"{name}.{marker}"]
            candidates = [file for file in self.files if file.name in example_names]
        return candidates[0].as_posix() if len(candidates) == 1 else None

    def _require_unique(self, candidates: list[Path], description: str, option: str) -> str:
        """Return the only path in `candidates`, or raise an InputError that tells the user to pass `option`."""
        if len(candidates) == 1:
            return candidates[0].as_posix()
        problem = f"no {description}"
        if candidates:
            problem = f"more than one {description} ({format_list([str(path) for path in candidates])})"
        raise InputError(f"{self.root}: {problem}; name it with {option}")


def _is_skipped(directory: Path) -> bool:
    return directory.name in _SKIPPED_DIRECTORY_NAMES or (directory / "pyvenv.cfg").exists()


def _is_soul_program(source: bytes) -> bool:
    return _RUNTIME_HEADER_FILENAME.encode() in source and bool(re.search(rb"\bint\s+main\s*\(", source))


def _read_first_lines(file: Path) -> list[str]:
    if not file.is_file():
        return []
    return read_bytes(file).decode("utf-8-sig", "replace").splitlines()[:_MAX_HEADER_LINE_COUNT]
