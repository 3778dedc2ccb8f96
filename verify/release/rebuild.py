"""The independent second build: no cache, one core, and a different directory, time zone, locale and umask."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from verify.base.files import mirror_ancestors
from verify.base.run_resources import RunResources
from verify.build.artifacts import EXECUTABLE_FILENAME
from verify.build.cache import BuildCache
from verify.build.link import Linker, read_dynamic_requirements
from verify.build.objects import ObjectCompiler, create_whole_file_unit
from verify.build.source_facts import preprocess_sources
from verify.build.sources import get_contract_relative_path
from verify.build.toolchain import BuildEnvironment, Toolchain
from verify.contract.model import Contract
from verify.release.libraries import LinkedLibrary, identify_linked_libraries
from verify.sandbox.tools import ToolSandbox

REBUILD_ENVIRONMENT = BuildEnvironment(time_zone="<+1345>-13:45", locale="C.UTF-8", umask=0o077)


class ReleaseBuild(Struct, frozen=True):
    executable: bytes
    compiler: str
    linker: str
    flags: tuple[str, ...]
    needed_libraries: tuple[str, ...]  # the executable's DT_NEEDED entries
    libraries: tuple[LinkedLibrary, ...]


def rebuild_executable(contract: Contract, resources: RunResources, tool_sandbox: ToolSandbox) -> ReleaseBuild:
    """Build the release executable in a different environment. Raise ToolError if the build fails."""
    root = _mirror_directory(contract.root.resolve(), resources.create_directory("rebuild"))
    mirrored_contract = replace(
        contract,
        file=root / contract.file.name,
        soul=replace(contract.soul, source=get_contract_relative_path(contract, contract.soul.source)),
        runtime=replace(contract.runtime, path=get_contract_relative_path(contract, contract.runtime.path)),
    )
    with resources.open_thread_pool(1) as pool:
        return pool.submit(_build_on_one_core, mirrored_contract, resources, tool_sandbox).result()


def _build_on_one_core(contract: Contract, resources: RunResources, tool_sandbox: ToolSandbox) -> ReleaseBuild:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # applies to this thread and its children
    toolchain = Toolchain(contract, resources, tool_sandbox=tool_sandbox, build_environment=REBUILD_ENVIRONMENT)
    return build_executable(contract, toolchain)


def build_executable(contract: Contract, toolchain: Toolchain) -> ReleaseBuild:
    """Build only the release executable, with no cache. Raise ToolError if the build fails."""
    no_cache = BuildCache(None)
    sources = preprocess_sources(contract, toolchain, no_cache)
    compiler = ObjectCompiler(toolchain, no_cache)
    units = [create_whole_file_unit(contract, source, sources.flags) for source in (sources.soul, *sources.runtime)]
    with toolchain.run_resources.open_thread_pool() as pool:
        object_files = list(pool.map(compiler.compile_unit, units))
    link_directory = toolchain.create_directory("link")
    linker = Linker(contract, toolchain, sources.flags)
    linker.link_release(object_files, link_directory)
    executable = toolchain.read_output(link_directory / EXECUTABLE_FILENAME)
    needed_libraries, _ = read_dynamic_requirements(toolchain, link_directory / EXECUTABLE_FILENAME)
    libraries = identify_linked_libraries(linker.get_external_inputs(), needed_libraries)
    return ReleaseBuild(
        executable, toolchain.version, toolchain.get_linker_version(), sources.flags, needed_libraries, libraries
    )


def _mirror_directory(root: Path, base: Path) -> Path:
    """Create a directory under `base` from which every relative path, even with `..`, resolves as from `root`."""
    mirror = mirror_ancestors(root, base)
    for entry in root.iterdir():
        (mirror / entry.name).symlink_to(entry)
    return mirror
