"""Preprocessed sources. The same text is hashed, analyzed and compiled, so the three cannot disagree."""

import os
import re
from functools import cached_property
from pathlib import Path

from verify.base.files import compute_sha256
from verify.base.lfs import reject_pointer
from verify.build.toolchain import Toolchain
from verify.contract.model import Contract
lazy from verify.csource.outline import Outline

_DEPENDENCY_PATTERN = re.compile(r"(?:\\[ #]|\S)+")
_LOCAL_SYSTEM_HEADER_PATTERN = re.compile(rb'\n# 1 "([^/<"][^"]*)" 1 3')
_SEPARATOR_REGEX = rb"(?:\s|(?<=\n)#.*)*+"  # line markers may come between any two tokens
_ASSEMBLY_PATTERN = re.compile(
    rb"(?:asm|section)(?:__)?\b%b(?:_*(?:volatile|inline|goto)_*%b)*\(" % (_SEPARATOR_REGEX, _SEPARATOR_REGEX)
)
_SYMBOL_NAME_PATTERN = re.compile(rb'(?:%b"[\w.@$]*")*%b[:)]' % (_SEPARATOR_REGEX, _SEPARATOR_REGEX))
# SOURCE_DATE_EPOCH does not affect __TIMESTAMP__, and clang before 16 ignores it.
_FIXED_TIMESTAMP_FLAGS = (
    "-Wno-builtin-macro-redefined",
    '-D__DATE__="Jan  1 1970"',
    '-D__TIME__="00:00:00"',
    '-D__TIMESTAMP__="Thu Jan  1 00:00:00 1970"',
)


def get_compile_flags(contract: Contract, toolchain: Toolchain, extra_flags: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return the contract's flags, after a default that they may override and before those the witnesses require."""
    clang_flags = ("-fsemantic-interposition", "-Qunused-arguments") if toolchain.is_clang else ()
    return (
        "-Werror=implicit-function-declaration",
        *contract.build.cflags,
        "-fPIC",
        "-fno-lto",
        "-fno-optimize-sibling-calls",
        "-fasynchronous-unwind-tables",
        *clang_flags,
        *extra_flags,
    )


def get_include_flags(contract: Contract) -> tuple[str, ...]:
    return ("-I", get_contract_relative_path(contract, contract.runtime.path))


def get_prefix_map_flags(contract: Contract) -> tuple[str, ...]:
    """Return flags that give directories outside the contract's a fixed name in `__FILE__` and debug information."""
    directories = {"soul": Path(contract.soul.source).parent, "runtime": Path(contract.runtime.path)}
    flags = []
    for name, directory in directories.items():
        relative_path = get_contract_relative_path(contract, directory)
        if Path(relative_path).parts[:1] == ("..",):
            flags.append(f"-ffile-prefix-map={relative_path}/={name}/")
    return tuple(flags)


def get_contract_relative_path(contract: Contract, path: str | Path) -> str:
    """Return `path` as the compiler receives it: relative, so the checkout's location is in no key or object file."""
    full_path = contract.root / path
    base_directory = contract.root if full_path.is_relative_to(contract.root) else contract.root.resolve()
    return os.path.relpath(full_path, base_directory)


def _has_assembly(text: bytes) -> bool:
    """Return whether `text` passes the assembler more than a name. Directives have too many forms to search for."""
    for keyword in (b"asm", b"section"):
        offset = text.find(keyword)  # much faster than a search with the pattern
        while offset >= 0:
            match = _ASSEMBLY_PATTERN.match(text, offset)
            starts_word = not text[offset - 1 : offset].isalnum()
            if match and starts_word and not _SYMBOL_NAME_PATTERN.match(text, match.end()):
                return True
            offset = text.find(keyword, offset + 1)
    return False


class PreprocessedSource:
    def __init__(self, contract: Contract, toolchain: Toolchain, flags: tuple[str, ...], path: str | Path) -> None:
        self.name = get_contract_relative_path(contract, path)
        dependency_file = toolchain.create_directory("includes") / "rule"
        flags = (
            *get_include_flags(contract),
            *flags,
            *_FIXED_TIMESTAMP_FLAGS,
            *get_prefix_map_flags(contract),
            "-fno-working-directory",
        )
        self.text = toolchain.run_compiler(*flags, "-E", "-MMD", "-MT", "x", "-MF", dependency_file, self.name)
        self.digest = compute_sha256(self.text)
        prerequisites = os.fsdecode(toolchain.read_output(dependency_file)).replace("\\\n", " ").removeprefix("x:")
        # Every file that was read, except system headers.
        self.dependency_paths = tuple(
            get_contract_relative_path(contract, re.sub(r"\\([ #])", r"\1", name).replace("$$", "$"))
            for name in _DEPENDENCY_PATTERN.findall(prerequisites)
        )
        # The headers that -isystem found by a relative path. They too can shadow a pinned header.
        self.local_system_header_paths = [
            get_contract_relative_path(contract, os.fsdecode(name))
            for name in _LOCAL_SYSTEM_HEADER_PATTERN.findall(self.text)
        ]
        for name in (*self.dependency_paths, *self.local_system_header_paths):
            reject_pointer(contract.root / name)
        # Assembly can read files, so the text alone may not determine the object.
        self.has_inline_assembly = _has_assembly(self.text)

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.text)
