"""The outputs of a build: the release executable, and the same objects as an instrumented program."""

import glob
import re
from functools import cached_property
from pathlib import Path
from typing import Literal
lazy from importlib.util import find_spec

from msgspec import Struct

from verify.build import instrument
from verify.datamodel.result import BuildRecord
from verify.datamodel.source import SymbolTable

# "whole" can be released, "fast" may be split, "smoke" is also unoptimized, and "sanitized" runs under ASan.
BuildMode = Literal["whole", "fast", "smoke", "sanitized"]
BUILD_MODE_FLAGS: dict[BuildMode, tuple[str, ...]] = {
    "whole": (),
    "fast": (),
    "smoke": ("-O0", "-U_FORTIFY_SOURCE"),
    "sanitized": ("-O1", "-U_FORTIFY_SOURCE", "-g1", "-fsanitize=address,undefined", "-fno-omit-frame-pointer"),
}
_SHARED_LIBRARY_PATTERN = re.compile(r"(.+\.so)(?:\.\d+)*")
EXECUTABLE_FILENAME = "soul"
DEBUG_FILENAME = "soul.debug"
MODULE_FILENAME = f"{instrument.CFFI_MODULE_NAME}.so"


class BuildArtifacts(Struct, frozen=True, dict=True):
    record: BuildRecord
    files: dict[str, bytes]
    functions: SymbolTable
    soul_imports: frozenset[str]
    runtime_exports: frozenset[str]
    link_input_fingerprints: list[tuple[str, int, int, int]]
    run_paths: tuple[str, ...] = ()  # the executable's RUNPATH or RPATH entries
    has_split_failed: bool = False  # the soul is large enough to split, but had to be compiled whole

    @property
    def shared_libraries(self) -> list[Path]:
        """The linked shared libraries, under all of their names and by each path that the loader will try."""
        libraries: set[Path] = set()
        for path, *_ in self.link_input_fingerprints:
            libraries.update(_list_library_names(Path(path)))
        resolved_libraries = {library.resolve() for library in libraries}
        # The empty directory is for a DT_NEEDED name that is itself an absolute path.
        for directory in ("", *filter(_resolves_in_sandbox, self.run_paths)):
            for name in self.record.libraries:
                candidate = Path(directory, name)
                if candidate.is_absolute() and candidate.resolve() in resolved_libraries:
                    libraries.add(candidate)
        return sorted(libraries)

    @cached_property
    def library_search_path(self) -> list[str]:
        """The directories that LD_LIBRARY_PATH must add in place of run paths that do not resolve in the sandbox."""
        if all(map(_resolves_in_sandbox, self.run_paths)):
            return []
        directories = {library.parent for library in self.shared_libraries}
        # A compiler's sysroot has a C library of its own, which is incompatible with the host's loader.
        return sorted(str(directory) for directory in directories if not (directory / "libc.so.6").exists())

    def install_files(self, directory: Path) -> None:
        for name, data in self.files.items():
            (directory / name).write_bytes(data)
            (directory / name).chmod(0o755)


def _list_library_names(linked_file: Path) -> list[Path]:
    """Return `linked_file` under each of its versioned names, if it is a shared library outside /usr/lib."""
    directory = linked_file.parent
    if ".." in directory.parts:  # the directories that it passes through do not exist in the sandbox
        directory = directory.resolve()
    match = _SHARED_LIBRARY_PATTERN.fullmatch(linked_file.name)
    if not match or directory.resolve().is_relative_to("/usr/lib"):
        return []
    return list(directory.glob(f"{glob.escape(match[1])}*"))


def _resolves_in_sandbox(run_path: str) -> bool:
    """Reject `$ORIGIN` and relative paths, which differ in the sandbox, and `..`, whose directory may be absent."""
    return run_path.startswith("/") and ".." not in Path(run_path).parts


def find_cffi_backend() -> str:
    spec = find_spec("_cffi_backend")
    assert spec and spec.origin, "cffi is a dependency"
    return spec.origin
