"""Running the linker, and inspecting its output."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from verify.base.errors import BuildSetupError, InputError
from verify.base.lfs import reject_pointer
from verify.build.artifacts import DEBUG_FILENAME, EXECUTABLE_FILENAME
from verify.build.cache import fingerprint_files
from verify.build.toolchain import Toolchain, ToolError
from verify.contract.model import Contract

_MISSING_LIBRARY_PATTERN = re.compile(
    r"(?:cannot find -l|unable to find library -l|cannot find (?=\S+\.(?:a|so|o)\b)|no such file or directory: ')"
    r":?([^\s:']+)"
)
_LIBRARY_PATH_PATTERN = re.compile(r"/|\.(?:a|o|so[.\d]*)$")
# The gate strips the release executable itself, and needs the symbols of every other output.
_STRIP_FLAGS = ("-s", "-Wl,-s", "-Wl,--strip-all")
_UNDEFINED_SYMBOL_PATTERN = re.compile(r"undefined (?:reference to [`']|symbol: )(\w+)")


def get_library_flags(contract: Contract) -> list[str]:
    return [_to_linker_argument(entry) for entry in contract.build.libs]


def _to_linker_argument(entry: str) -> str:
    """Convert `entry`: a flag, a path, a library's name, or `:FILE` to search the library path for that file name."""
    is_path = _LIBRARY_PATH_PATTERN.search(entry) and not entry.startswith(":")
    return entry if is_path or entry.startswith("-") else f"-l{entry}"


class Linker:
    """Links with the contract's flags and libraries, and records the files that the linker reads."""

    def __init__(self, contract: Contract, toolchain: Toolchain, flags: Sequence[str]) -> None:
        self._contract = contract
        self.toolchain = toolchain
        self._flags = flags
        self._traced_inputs: list[str] = []

    def link_objects(
        self, objects: Sequence[Path], output: Path, *options: str, excluded_flags: Sequence[str] = ()
    ) -> None:
        arguments: list[str | Path] = [*self._flags, *objects, "-o", output, *get_library_flags(self._contract)]
        arguments = [argument for argument in arguments if argument not in (*_STRIP_FLAGS, *excluded_flags)]
        trace = run_linker(self._contract, self.toolchain, [*arguments, *options, "-Wl,--trace"])
        self._traced_inputs += os.fsdecode(trace).splitlines()

    def link_release(self, objects: Sequence[Path], directory: Path) -> None:
        """Write the stripped executable to `directory`, and the same program with its symbols."""
        self.link_objects(objects, directory / DEBUG_FILENAME, "-rdynamic")
        if self.toolchain.is_zig:  # the host's objcopy is not pinned
            self.link_objects(objects, directory / EXECUTABLE_FILENAME, "-rdynamic", "-s")
        else:
            self.toolchain.run_tool(
                "objcopy", "--strip-all", directory / DEBUG_FILENAME, directory / EXECUTABLE_FILENAME
            )

    def get_external_inputs(self) -> set[Path]:
        """Return the linked files that this run did not create. A symlink in its directory counts as its target."""
        # The trace names an archive's member as `ARCHIVE(MEMBER)`.
        files = {self._contract.root / re.sub(r"\([^/]*\)$", "", line) for line in self._traced_inputs}
        return {file for file in files if not file.resolve().is_relative_to(self.toolchain.run_resources.directory)}

    def fingerprint_inputs(self) -> list[tuple[str, int, int, int]]:
        """Fingerprint the linked libraries, and their directories, in which a new file could shadow one."""
        files = self.get_external_inputs()
        return fingerprint_files(sorted(map(str, files | {file.parent for file in files})))


def run_linker(
    contract: Contract, toolchain: Toolchain, arguments: Sequence[str | Path], source: bytes | None = None
) -> bytes:
    try:
        return toolchain.run_compiler(*arguments, source=source)
    except ToolError as error:
        # A linker parses a Git LFS pointer as an invalid linker script, and prints its path.
        for field in re.split(r"[:\n]", error.output):
            reject_pointer(contract.root / field.strip())
        if names := _MISSING_LIBRARY_PATTERN.findall(error.output):
            raise BuildSetupError(
                f"the library `{'`, `'.join(names)}` is not installed",
                "install its development package, or remove it from [build] libs",
                contract.file,
            ) from error
        raise


def parse_undefined_symbols(linker_output: str) -> set[str]:
    return set(_UNDEFINED_SYMBOL_PATTERN.findall(linker_output))


def read_symbols(toolchain: Toolchain, files: Sequence[Path]) -> list[tuple[str, str, int, int]]:
    """Return the name, nm type letter, address and size of each symbol in `files`."""
    # With an explicit --target, nm does not load every linker plugin. The `.L` symbols are string literals.
    listing = toolchain.run_tool("nm", "--portability", "--no-sort", "--target=elf64-little", *files)
    rows = re.findall(r"\n(?!\.L)(\S+) (\w) +([0-9a-f]*) *([0-9a-f]*)(?=\n)", f"\n{listing}")
    return [(name, letter, int(address or "0", 16), int(size or "0", 16)) for name, letter, address, size in rows]


def read_run_paths(toolchain: Toolchain, executable: Path) -> tuple[str, ...]:
    dynamic_section = toolchain.run_tool("readelf", "--wide", "--dynamic", executable)
    values = re.findall(r"\((?:RUNPATH|RPATH)\)[^[]*\[(.+)\]", dynamic_section)
    return tuple(directory for value in values for directory in value.split(":"))


def reject_relative_libraries(contract: Contract, needed_libraries: Sequence[str]) -> None:
    """Raise InputError for a relative DT_NEEDED path. The linker records a library with no soname by its given path."""
    for name in needed_libraries:
        if "/" in name and not name.startswith("/"):
            raise InputError(
                f"{contract.file}: `{name}` has no soname, so the executable would look for it relative to its working "
                "directory; give its absolute path in [build] libs, or build it with -Wl,-soname and add -Wl,-rpath,DIR"
            )


def read_dynamic_requirements(toolchain: Toolchain, executable: Path) -> tuple[tuple[str, ...], str | None]:
    """Return the shared libraries that `executable` needs, and the lowest glibc version that has all its symbols."""
    listing = toolchain.run_tool("readelf", "--wide", "--dynamic", "--version-info", executable)
    versions = re.findall(r"Name: GLIBC_([\d.]+)", listing)
    glibc_version = max(versions, key=lambda version: [int(part) for part in version.split(".")], default=None)
    return tuple(re.findall(r"\(NEEDED\).*\[(.+)\]", listing)), glibc_version
