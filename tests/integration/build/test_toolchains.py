import os
import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

from support.minimal_soul import RUNTIME_SOURCE, MinimalSoul, run_executable
from support.soul_repo import CONTRACT_PATH, SoulRepo, get_finding_codes
from verify.base.errors import HostResourceError
from verify.base.run_resources import RunResources
from verify.contract.lock import pin_runtime
from verify.release.pipeline import check_rebuild
from verify.release.rebuild import rebuild_executable
from verify.sandbox.tools import ToolSandbox

TIMESTAMP_SOURCE = """#include <assert.h>
#include <stdio.h>
int main(int argc, char **argv) { assert(puts(__FILE__ " " __DATE__ " " __TIME__ " " __TIMESTAMP__) > 0); }"""


def require_toolchain(toolchain):
    if not (find_spec("ziglang") if toolchain == "zig" else shutil.which(toolchain)):
        pytest.skip(f"{toolchain} is not installed")


@pytest.mark.parametrize("toolchain", ["gcc", "clang", "zig"])
def test_builder_produces_identical_executable_and_debug_file_in_two_checkouts(
    tmp_path, monkeypatch, cache_directory, toolchain
):
    require_toolchain(toolchain)

    def build_checkout(root, runtime, cache):
        soul = MinimalSoul(
            tmp_path / root, TIMESTAMP_SOURCE, runtime, toolchain=toolchain, cflags=["-O2", "-g"], libs=["-s"]
        )
        soul.write_file(f"{runtime}/el_runtime.c", RUNTIME_SOURCE + "const char *where = __FILE__;")
        timestamp = len(root) * 10**6  # differs between the two checkouts
        os.utime(soul.root / "dist/soul.c", (timestamp, timestamp))
        return soul.build_programs(cache)

    first_build = build_checkout("a", "../runtime", cache_directory)
    for name, value in {"TZ": "Asia/Tokyo", "LC_ALL": "C.UTF-8", "CFLAGS": "-O0", "SOURCE_DATE_EPOCH": "9"}.items():
        monkeypatch.setenv(name, value)
    saved_umask = os.umask(0o077)
    try:
        second_build = build_checkout("deeper/dé=pôt b", tmp_path / "elsewhere/el", None)
    finally:
        os.umask(saved_umask)
    for name in ("soul", "soul.debug"):
        assert first_build.files[name] == second_build.files[name], name
    assert b".debug_info" in first_build.files["soul.debug"]
    assert b".symtab" not in first_build.files["soul"]
    assert run_executable(first_build) == "dist/soul.c Jan  1 1970 00:00:00 Thu Jan  1 00:00:00 1970\n"
    assert "libc.so.6" in first_build.record.libraries
    assert first_build.record.glibc


@pytest.mark.parametrize("toolchain", ["clang", "zig"])
def test_gate_attributes_loss_to_function_with_clang_and_zig(tmp_path, toolchain):
    require_toolchain(toolchain)
    repo = SoulRepo(tmp_path / "repo").replace_text(CONTRACT_PATH, "[build]", f'[build]\ntoolchain = "{toolchain}"')
    pin_runtime(repo.contract)
    repo.replace_text(CONTRACT_PATH, '"-O0"', '"-O1"').add_declarations(
        "void lose(void) { engram_forget(EL_STR(LOST)); }"
    )
    repo.add_declarations(f'#define LOST "{repo.read_snapshot_nodes()[0]["id"]}"').insert_at_boot("lose();")
    result = repo.run_gate()
    assert get_finding_codes(result) == {"forget.unexpected"}
    assert ("lose", "main") in {loss.stack for loss in result.findings[0].nodes}


@pytest.mark.parametrize("runtime", ["{base}/repo/rt", "../rt"])
def test_rebuild_executable_finds_runtime_by_absolute_or_parent_path(tmp_path, cache_directory, runtime):
    strict_flags = ["-g", "-Wall", "-Werror", "-pedantic-errors"]
    soul = MinimalSoul(tmp_path / "repo", TIMESTAMP_SOURCE, runtime.format(base=tmp_path), cflags=strict_flags)
    with RunResources() as run_resources:
        rebuilt = rebuild_executable(soul.contract, run_resources, ToolSandbox(run_resources, None))
    assert rebuilt.executable == soul.build_programs(cache_directory).files["soul"]


@pytest.mark.parametrize("compiler_error", ["cannot open an input file", "No space left on device"])
def test_release_blocks_failed_rebuild_unless_host_lacks_resources(tmp_path, compiler_error):
    soul = MinimalSoul(tmp_path / "repo", toolchain="./cc")
    soul.write_file(
        "cc", f'#!/bin/sh\ncase "$*" in *soul.c*) echo "cc: {compiler_error}" >&2; exit 1;; esac\nexec cc "$@"\n', 0o755
    )
    expectation = pytest.raises(HostResourceError) if "space" in compiler_error else nullcontext()
    with RunResources() as run_resources, expectation:
        check, release_build = check_rebuild(
            soul.contract, b"gated", tmp_path, run_resources, ToolSandbox(run_resources, None)
        )
        assert (check.outcome, check.summary, release_build) == ("block", "release.rebuild_failed", None)
        assert compiler_error in check.findings[0].output
