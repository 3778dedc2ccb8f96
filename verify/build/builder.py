"""Compile once and link twice: the release executable, and the same objects as an instrumented program.

Invariants:
- The release executable is linked from the soul's objects and then the runtime's, and contains no probe.
- Cached artifacts are used only if the sources, flags, toolchain, gate code and every link input are unchanged.
  A source with inline assembly is never cached, since the assembler can read other files.
- A split build never decides that a soul fails to build. If it fails, the whole file is compiled.
"""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.base.files import compute_sha256
from verify.build import instrument
from verify.build.artifacts import (
    DEBUG_FILENAME,
    EXECUTABLE_FILENAME,
    MODULE_FILENAME,
    BuildArtifacts,
    BuildMode,
    find_cffi_backend,
)
from verify.build.cache import BuildCache, compute_cache_key, fingerprint_files, hash_gate_code
from verify.build.clock_library import (
    ALLOCATORS_FILENAME,
    CLOCK_LIBRARY_FILENAME,
    HOST_FILENAME,
    build_clock_library,
    build_host_executable,
    format_allocator_preloads,
    needs_executable_stack,
)
from verify.build.instrumented import (
    create_instrumentation_error,
    create_probe_units,
    link_instrumented_program,
    rename_tapped_symbols,
)
from verify.build.link import Linker, read_dynamic_requirements, read_run_paths, read_symbols, reject_relative_libraries
from verify.build.objects import ObjectCompiler, TranslationUnit, create_whole_file_unit
from verify.build.source_facts import PreprocessedSources, SourceFacts
from verify.build.toolchain import Toolchain, ToolError, extract_flag_paths
from verify.contract.model import Contract
from verify.datamodel.result import BuildRecord
from verify.datamodel.source import SymbolTable
lazy from verify.build.split import TooSmallToSplitError, UnsplittableError, create_cross_unit_check, create_split_units

# A typical edit invalidates at most this many units. So few are compiled while the source is still being analyzed.
_MAX_EARLY_UNIT_COUNT = 2
_EXPORTED_SYMBOL_TYPES = "TWiDBRVC"  # nm's letters for the definitions that another object can link to


class Builder:
    def __init__(
        self,
        contract: Contract,
        toolchain: Toolchain,
        cache: BuildCache,
        sources: PreprocessedSources,
        get_facts: Callable[[], SourceFacts],
    ) -> None:
        """`get_facts` is called before any long compilation, and may raise to stop the build."""
        self._inputs = _BuildInputs(contract, toolchain, cache, sources, get_facts, ObjectCompiler(toolchain, cache))

    def build_artifacts(self, mode: BuildMode) -> BuildArtifacts:
        inputs = self._inputs
        is_cacheable = not any(source.has_inline_assembly for source in (inputs.sources.soul, *inputs.sources.runtime))
        key = self._compute_artifacts_key(mode)
        if is_cacheable:
            cached_artifacts = inputs.cache.get_entry(key, BuildArtifacts)
            if cached_artifacts and _has_unchanged_link_inputs(cached_artifacts):
                return replace(cached_artifacts, record=replace(cached_artifacts.record, units_compiled=0))
        with inputs.toolchain.run_resources.open_thread_pool() as pool:
            artifacts = self._build_whole_or_split(pool, mode)
        if is_cacheable:
            inputs.cache.put_entry(key, artifacts)
        return artifacts

    def _compute_artifacts_key(self, mode: BuildMode) -> str:
        inputs = self._inputs
        settings = inputs.contract.build
        # The paths are absolute, so that a checkout never gets a program that was linked with another's libraries.
        flag_paths = extract_flag_paths(inputs.contract.root, (*settings.cflags, *settings.libs))
        return compute_cache_key(
            "programs",
            hash_gate_code(),
            inputs.toolchain.identity,
            inputs.sources.digest,
            inputs.sources.flags,
            settings.libs,
            fingerprint_files(flag_paths),
            mode,
            sys.version,
            fingerprint_files([find_cffi_backend()]),
        )

    def _build_whole_or_split(self, pool: Executor, mode: BuildMode) -> BuildArtifacts:
        inputs = self._inputs
        whole_unit = create_whole_file_unit(inputs.contract, inputs.sources.soul, inputs.sources.flags)

        def build_whole_file(reason: str, has_split_failed: bool = False) -> BuildArtifacts:
            artifacts = _BuildAttempt(inputs, pool, mode).build_units([whole_unit], reason)
            return replace(artifacts, has_split_failed=has_split_failed)

        if mode == "whole":
            return build_whole_file("the file as written")
        if inputs.compiler.is_cached(whole_unit):
            return build_whole_file("the whole file was already compiled")
        try:
            outline = inputs.sources.soul.outline
            split_units = create_split_units(outline, whole_unit.flags, inputs.toolchain.is_clang)
            create_check_unit = partial(create_cross_unit_check, outline, whole_unit, inputs.contract.build.cflags)
            attempt = _BuildAttempt(inputs, pool, mode)
            return attempt.build_units(split_units, "split for speed; for verdicts only", create_check_unit)
        except UnsplittableError as error:
            return build_whole_file(f"not split: {error}", has_split_failed=not isinstance(error, TooSmallToSplitError))
        except ToolError:
            # The whole file decides whether the soul builds, and its diagnostics have the file's own line numbers.
            return build_whole_file("not split: its units did not build separately", has_split_failed=True)


def _has_unchanged_link_inputs(artifacts: BuildArtifacts) -> bool:
    paths = (path for path, *_ in artifacts.link_input_fingerprints)
    return artifacts.link_input_fingerprints == fingerprint_files(paths)


class _BuildInputs(Struct, frozen=True):
    contract: Contract
    toolchain: Toolchain
    cache: BuildCache
    sources: PreprocessedSources
    get_facts: Callable[[], SourceFacts]
    compiler: ObjectCompiler


class _LinkSymbols(Struct, frozen=True):
    soul_definitions: set[str]
    soul_imports: set[str]
    runtime_exports: set[str]


class _BuildAttempt:
    """One build from a given list of the soul's units. Each step is submitted to `pool` as early as it can run."""

    def __init__(self, inputs: _BuildInputs, pool: Executor, mode: BuildMode) -> None:
        self._inputs = inputs
        self._toolchain = inputs.toolchain
        self._pool = pool
        self._mode = mode
        self._is_sanitized = mode == "sanitized"  # then the instrumented program is the only executable
        self._directory = inputs.toolchain.create_directory("link")
        self._instrumented_file = self._directory / (EXECUTABLE_FILENAME if self._is_sanitized else MODULE_FILENAME)
        self._linker = Linker(inputs.contract, inputs.toolchain, inputs.sources.flags)
        self._compilations: dict[TranslationUnit, Future[Path]] = {}

    def build_units(
        self,
        soul_units: list[TranslationUnit],
        reason: str,
        create_check_unit: Callable[[], TranslationUnit] | None = None,
    ) -> BuildArtifacts:
        """Compile and link `soul_units`. The unit from `create_check_unit` must pass a syntax check as well."""
        inputs = self._inputs
        pool = self._pool
        runtime_units = [
            create_whole_file_unit(inputs.contract, source, inputs.sources.flags) for source in inputs.sources.runtime
        ]
        uncached_units = self._start_early_compilations(soul_units, runtime_units)
        clock_library = pool.submit(build_clock_library, self._toolchain, inputs.cache, self._directory)
        host_executable = pool.submit(build_host_executable, self._toolchain, inputs.cache, self._directory)
        linker_version = pool.submit(self._toolchain.get_linker_version)
        probe_units = create_probe_units(inputs.contract, inputs.cache, inputs.sources, inputs.get_facts(), self._mode)
        probe_objects = pool.map(inputs.compiler.compile_unit, probe_units)
        syntax_check = pool.submit(inputs.compiler.check_syntax, create_check_unit()) if create_check_unit else None
        self._start_compilations([*uncached_units, *soul_units])

        soul_objects = self._wait_for_objects(soul_units)
        runtime_objects = self._wait_for_objects(runtime_units)
        if syntax_check:
            syntax_check.result()
        release_link = None
        if not self._is_sanitized:
            release_link = pool.submit(self._linker.link_release, [*soul_objects, *runtime_objects], self._directory)
        symbols = self._read_link_symbols(soul_objects, runtime_objects)
        is_lld = "LLD" in linker_version.result()
        try:
            functions = self._link_instrumented(
                soul_objects, runtime_objects, probe_units, probe_objects, clock_library, symbols, is_lld
            )
        except ToolError as error:
            if release_link is None:
                raise
            release_link.result()  # if the release link fails too, the error is the soul's
            raise create_instrumentation_error(error.output) from error
        if release_link:
            release_link.result()
            self._request_executable_stack_if_needed()
        host_executable.result()

        files = self._read_output_files()
        record = self._create_record(files, reason, linker_version.result(), soul_objects, runtime_objects)
        files[ALLOCATORS_FILENAME] = format_allocator_preloads(() if self._is_sanitized else record.libraries)
        run_paths = read_run_paths(self._toolchain, self._directory / EXECUTABLE_FILENAME)
        return BuildArtifacts(
            record=record,
            files=files,
            functions=functions,
            soul_imports=frozenset(symbols.soul_imports),
            runtime_exports=frozenset(symbols.runtime_exports),
            link_input_fingerprints=self._linker.fingerprint_inputs(),
            run_paths=run_paths,
        )

    def _start_early_compilations(
        self, soul_units: list[TranslationUnit], runtime_units: list[TranslationUnit]
    ) -> list[TranslationUnit]:
        """Start the runtime and the first of the soul's units. Return the soul's uncached units, longest first."""
        uncached_units = [unit for unit in soul_units if not self._inputs.compiler.is_cached(unit)]
        uncached_units.sort(key=lambda unit: len(unit.text), reverse=True)  # so that the cores finish together
        is_whole_file = len(soul_units) == 1
        if is_whole_file or len(uncached_units) > _MAX_EARLY_UNIT_COUNT:
            self._inputs.get_facts()  # the compilation is long, so let the analysis stop the build first
        if is_whole_file:
            self._start_compilations([*uncached_units, *runtime_units])
        else:
            self._start_compilations([*runtime_units, *uncached_units[:_MAX_EARLY_UNIT_COUNT]])
        return uncached_units

    def _start_compilations(self, units: list[TranslationUnit]) -> None:
        for unit in units:
            if unit not in self._compilations:
                self._compilations[unit] = self._pool.submit(self._inputs.compiler.compile_unit, unit)

    def _wait_for_objects(self, units: list[TranslationUnit]) -> list[Path]:
        return [self._compilations[unit].result() for unit in units]

    def _read_link_symbols(self, soul_objects: list[Path], runtime_objects: list[Path]) -> _LinkSymbols:
        soul_symbols, runtime_symbols = self._pool.map(
            partial(read_symbols, self._toolchain), (soul_objects, runtime_objects)
        )
        soul_definitions = {name for name, symbol_type, *_ in soul_symbols if symbol_type != "U"}
        soul_references = {name for name, symbol_type, *_ in soul_symbols if symbol_type == "U"}
        runtime_exports = {name for name, symbol_type, *_ in runtime_symbols if symbol_type in _EXPORTED_SYMBOL_TYPES}
        return _LinkSymbols(soul_definitions, soul_references - soul_definitions, runtime_exports)

    def _link_instrumented(
        self,
        soul_objects: list[Path],
        runtime_objects: list[Path],
        probe_units: list[TranslationUnit],
        probe_objects: Iterable[Path],
        clock_library: Future[Path],
        symbols: _LinkSymbols,
        is_lld: bool,
    ) -> SymbolTable:
        """Wait for `probe_objects` and `clock_library`, link them with the soul, and return the soul's functions."""
        probe_unit, tap_unit, *_ = probe_units
        libc_names = instrument.find_wrapped_symbols(probe_unit.text)
        tapped_names = instrument.find_wrapped_symbols(tap_unit.text)
        wrapped_names = (libc_names - symbols.soul_definitions - symbols.runtime_exports) | {"main"}
        caller_objects = [*soul_objects, *probe_objects]
        if is_lld:
            caller_objects = rename_tapped_symbols(self._toolchain, caller_objects, tapped_names)
        else:
            wrapped_names |= tapped_names
        soul_count = len(soul_objects)
        objects = [*caller_objects[:soul_count], *runtime_objects, *caller_objects[soul_count:], clock_library.result()]
        return link_instrumented_program(
            self._linker, objects, wrapped_names, self._instrumented_file, symbols.soul_definitions
        )

    def _request_executable_stack_if_needed(self) -> None:
        if needs_executable_stack(self._toolchain, (self._instrumented_file, *self._linker.get_external_inputs())):
            build_clock_library(self._toolchain, self._inputs.cache, self._directory, executable_stack=True)

    def _read_output_files(self) -> dict[str, bytes]:
        names = [EXECUTABLE_FILENAME]
        if not self._is_sanitized:
            names += [DEBUG_FILENAME, MODULE_FILENAME]
        names += [CLOCK_LIBRARY_FILENAME, HOST_FILENAME]
        return {name: self._toolchain.read_output(self._directory / name) for name in names}

    def _create_record(
        self,
        files: dict[str, bytes],
        reason: str,
        linker_version: str,
        soul_objects: list[Path],
        runtime_objects: list[Path],
    ) -> BuildRecord:
        libraries, glibc_version = read_dynamic_requirements(self._toolchain, self._directory / EXECUTABLE_FILENAME)
        reject_relative_libraries(self._inputs.contract, libraries)
        return BuildRecord(
            kind=_get_build_kind(self._mode, len(soul_objects)),
            reason=reason,
            sha256=compute_sha256(files[EXECUTABLE_FILENAME]),
            compiler=self._toolchain.version,
            linker=linker_version,
            flags=self._inputs.sources.flags,
            libraries=libraries,
            glibc=glibc_version,
            units=len(soul_objects) + len(runtime_objects),
            units_compiled=len(self._inputs.compiler.compiled_paths & {*soul_objects, *runtime_objects}),
        )


def _get_build_kind(mode: BuildMode, soul_unit_count: int) -> Literal["smoke", "whole", "split"]:
    if mode == "smoke":
        return "smoke"
    return "whole" if soul_unit_count == 1 else "split"
