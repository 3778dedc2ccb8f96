"""Identify the libraries that the linker read: their digests and, where this machine records them, their versions."""

import io
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec import Struct
lazy from elftools.elf.elffile import ELFFile

from verify.base.files import compute_sha256, read_bytes

_ELF_MAGIC = b"\x7fELF"
_ARCHIVE_MAGIC = b"!<arch>"
_FILE_NAME_VERSION = re.compile(r"\.so\.(\d[\d.]*)$")
_DPKG_TIMEOUT_SECONDS = 60
_DPKG_FORMAT_OPTION = "--showformat=${binary:Package} ${Package} ${Version} ${Architecture}\n"


class LinkedLibrary(Struct, frozen=True):
    name: str  # the soname of a shared library, otherwise the file name
    is_shared: bool
    sha256: str
    version: str | None = None
    purl: str | None = None  # the package URL of the package that installed it


class _DebianPackage(Struct, frozen=True):
    version: str
    purl: str


def identify_linked_libraries(
    linker_inputs: Iterable[Path], needed_libraries: Collection[str]
) -> tuple[LinkedLibrary, ...]:
    """Return the static libraries among `linker_inputs`, and the shared ones that are in `needed_libraries`."""
    link_names = {file.resolve(): file.name for file in linker_inputs if file.is_file()}
    packages = _find_debian_packages(link_names)
    libraries = set()
    for file, link_name in link_names.items():
        content = read_bytes(file)
        if not content.startswith((_ELF_MAGIC, _ARCHIVE_MAGIC)):  # such as a linker script
            continue
        is_shared, name = _classify_library(content, link_name)
        if is_shared and name not in needed_libraries:
            continue
        sha256 = compute_sha256(content)
        if package := packages.get(file):
            libraries.add(LinkedLibrary(name, is_shared, sha256, package.version, package.purl))
        else:
            libraries.add(LinkedLibrary(name, is_shared, sha256, _parse_file_name_version(file.name)))
    return tuple(sorted(libraries, key=lambda library: (not library.is_shared, library.name, library.sha256)))


def _parse_file_name_version(file_name: str) -> str | None:
    version_match = _FILE_NAME_VERSION.search(file_name)
    return version_match[1] if version_match else None


def _classify_library(content: bytes, link_name: str) -> tuple[bool, str]:
    """Return whether `content` is a shared library, and its soname or else `link_name`."""
    if not content.startswith(_ELF_MAGIC):
        return False, link_name
    elf = ELFFile(io.BytesIO(content))
    if elf["e_type"] != "ET_DYN":
        return False, link_name
    dynamic_segment: Any = next(elf.iter_segments("PT_DYNAMIC"))
    return True, next((tag.soname for tag in dynamic_segment.iter_tags("DT_SONAME")), link_name)


def _find_debian_packages(files: Iterable[Path]) -> dict[Path, _DebianPackage]:
    package_names = _find_owning_package_names(files)
    if not package_names:
        return {}
    vendor = _get_distribution_id()
    packages = {}
    for line in _run_dpkg_query(_DPKG_FORMAT_OPTION, "--show", *package_names.values()):
        match line.split():
            case [qualified_name, name, version, architecture]:
                purl = f"pkg:deb/{vendor}/{quote(name)}@{quote(version, safe=':')}?arch={architecture}"
                packages[qualified_name] = _DebianPackage(version, purl)
    return {file: packages[name] for file, name in package_names.items() if name in packages}


def _find_owning_package_names(files: Iterable[Path]) -> dict[Path, str]:
    """Return the name of the first package that owns each of `files`, omitting files that no package owns."""
    files_by_path = {}
    for file in files:
        files_by_path[str(file)] = file
        # dpkg may record a file under /usr by the path that it had before /lib became a symbolic link.
        files_by_path[str(file).removeprefix("/usr")] = file
    owners_by_path = {}
    for line in _run_dpkg_query("--search", *files_by_path):
        owners, _, path = line.partition(": ")
        owners_by_path[path] = owners.partition(",")[0]
    return {file: owners_by_path[path] for path, file in files_by_path.items() if path in owners_by_path}


def _get_distribution_id() -> str:
    try:
        return platform.freedesktop_os_release()["ID"]
    except OSError:
        return "debian"


def _run_dpkg_query(*arguments: str) -> list[str]:
    """Return the output lines of dpkg-query, or no lines if it is not installed or times out."""
    program = shutil.which("dpkg-query", path=os.defpath)
    if not program:
        return []
    try:
        process = subprocess.run([program, *arguments], capture_output=True, env={}, timeout=_DPKG_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return []
    return os.fsdecode(process.stdout).splitlines()
