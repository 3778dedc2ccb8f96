"""Compiling translation units to object files, through the cache. Different units may be compiled in parallel."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from verify.build.cache import BuildCache, compute_cache_key
from verify.build.sources import PreprocessedSource, get_include_flags, get_prefix_map_flags
from verify.build.toolchain import Toolchain, ToolError
from verify.contract.model import Contract


class TranslationUnit(Struct, frozen=True):
    text: bytes
    flags: tuple[str, ...]
    is_preprocessed: bool = True
    # The arguments that compile the original file. Preprocessed text gets other warnings, so that file decides -Werror.
    original_source_arguments: tuple[str, ...] = ()
    is_cacheable: bool = True

    def compute_key(self, toolchain: Toolchain) -> str:
        return compute_cache_key("object", toolchain.identity, self.flags, self.is_preprocessed, self.text)


def create_whole_file_unit(contract: Contract, source: PreprocessedSource, flags: tuple[str, ...]) -> TranslationUnit:
    original_arguments = (*get_include_flags(contract), source.name)
    flags = (*flags, *get_prefix_map_flags(contract))
    return TranslationUnit(
        source.text, flags, original_source_arguments=original_arguments, is_cacheable=not source.has_inline_assembly
    )


class ObjectCompiler:
    def __init__(self, toolchain: Toolchain, cache: BuildCache) -> None:
        self._toolchain = toolchain
        self._cache = cache
        self._directory = toolchain.create_directory("objects")
        self._object_files: dict[TranslationUnit, Path | None] = {}
        self.compiled_paths: set[Path] = set()

    def is_cached(self, unit: TranslationUnit) -> bool:
        return bool(self._find_object(unit))

    def compile_unit(self, unit: TranslationUnit) -> Path:
        if cached_file := self._find_object(unit):
            return cached_file
        key = unit.compute_key(self._toolchain)
        file = self._directory / f"{key}.o"
        self._run_compiler(unit, "-c", "-o", file)
        self.compiled_paths.add(file)
        self._object_files[unit] = file
        if unit.is_cacheable:
            self._cache.put_entry(key, self._toolchain.read_output(file))
        return file

    def _find_object(self, unit: TranslationUnit) -> Path | None:
        """Return the object file of `unit` if this run has compiled it or the cache has it."""
        if unit not in self._object_files:
            self._object_files[unit] = self._restore_from_cache(unit)
        return self._object_files[unit]

    def _restore_from_cache(self, unit: TranslationUnit) -> Path | None:
        if not unit.is_cacheable:
            return None
        key = unit.compute_key(self._toolchain)
        content = self._cache.get_entry(key, bytes)
        if not content:
            return None
        file = self._directory / f"{key}.o"
        file.write_bytes(content)
        return file

    def check_syntax(self, unit: TranslationUnit) -> None:
        key = compute_cache_key("syntax check", unit.compute_key(self._toolchain))
        if not (unit.is_cacheable and self._cache.get_entry(key, bool)):
            self._run_compiler(unit, "-fsyntax-only")
            self._cache.put_entry(key, True)

    def _run_compiler(self, unit: TranslationUnit, *output_options: str | Path) -> None:
        language = "cpp-output" if unit.is_preprocessed else "c"
        # Only debug information records the working directory, and it must not differ between checkouts.
        if self._toolchain.is_clang:
            directory_flag = "-fdebug-compilation-dir=."
        else:
            directory_flag = f"-fdebug-prefix-map={self._toolchain.root.resolve()}=."
        arguments: Sequence[str | Path] = (directory_flag, *unit.flags, "-pipe", "-x", language, "-", *output_options)
        try:
            self._toolchain.run_compiler(*arguments, source=unit.text)
        except ToolError as error:
            if not unit.original_source_arguments or "-Werror" not in error.output:
                raise
            # If the original file compiles, the warning came from preprocessing it, and is ignored.
            self._toolchain.run_compiler(*unit.flags, *unit.original_source_arguments, "-c", "-o", os.devnull)
            self._toolchain.run_compiler("-w", *arguments, source=unit.text)
