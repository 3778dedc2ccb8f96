import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.minimal_soul import MinimalSoul, run_executable
from verify.build.cache import BuildCache

PRINT_N_SOURCE = "int main(void) { show(N); return 0; }"


def test_build_cache_reuses_artifacts_across_checkouts(minimal_soul, tmp_path, cache_directory):
    first_build = minimal_soul.build_programs(cache_directory)
    second_build = MinimalSoul(tmp_path / "other").build_programs(cache_directory)
    assert second_build.record.units_compiled == 0
    assert second_build.files == first_build.files


def test_build_cache_misses_after_header_edit_shadowing_header_or_flag_change(minimal_soul, cache_directory):
    minimal_soul.write_soul(f'#include "n.h"\n{PRINT_N_SOURCE}').write_contract(cflags=["-Iinclude"])
    assert minimal_soul.write_file("include/n.h", "#define N 1").build_and_run(cache_directory) == "1\n"
    original_status = (minimal_soul.root / "include/n.h").stat()
    minimal_soul.write_file("include/n.h", "#define N 2")
    os.utime(minimal_soul.root / "include/n.h", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert minimal_soul.build_and_run(cache_directory) == "2\n"
    assert minimal_soul.write_file("dist/n.h", "#define N sizeof(enum { A })").build_and_run(cache_directory) == "4\n"
    assert minimal_soul.write_contract(cflags=["-Iinclude", "-fshort-enums"]).build_and_run(cache_directory) == "1\n"


def test_build_cache_misses_after_compiler_changes_behind_wrapper(minimal_soul, cache_directory):
    minimal_soul.write_soul("enum e { A }; int main(void) { show(sizeof(enum e)); return 0; }").write_contract(
        toolchain="./wrapper"
    )
    minimal_soul.write_file("wrapper", '#!/bin/sh\nexec ./real "$@"', 0o755)
    assert minimal_soul.write_file("real", '#!/bin/sh\nexec cc "$@"', 0o755).build_and_run(cache_directory) == "4\n"
    assert (
        minimal_soul.write_file("real", '#!/bin/sh\nexec cc -fshort-enums "$@"', 0o755).build_and_run(cache_directory)
        == "1\n"
    )


def test_build_cache_misses_when_static_library_differs(tmp_path, cache_directory):
    def add_library(checkout, number):
        checkout.write_file("lib/n.c", f"int number(void) {{ return {number}; }}")
        subprocess.run("cc -fPIC -c n.c && ar rc libn.a n.o", shell=True, cwd=checkout.root / "lib", check=True)
        return checkout

    soul_source = "int number(void); int main(void) { show(number()); return 0; }"
    first_checkout = MinimalSoul(tmp_path / "first", soul_source, libs=["-Llib", "n"])
    second_checkout = MinimalSoul(tmp_path / "second", soul_source, libs=["-Llib", "n"])
    assert add_library(first_checkout, 1).build_and_run(cache_directory) == "1\n"
    assert add_library(second_checkout, 2).build_and_run(cache_directory) == "2\n"
    assert add_library(first_checkout, 3).build_and_run(cache_directory) == "3\n"
    assert first_checkout.write_contract(libs=["lib/libn.a"]).build_and_run(cache_directory) == "3\n"


@pytest.mark.parametrize("directive", [".INCBIN", '.inc" "bin', r".\151ncbin"])
def test_build_cache_skips_source_whose_assembly_reads_a_file(minimal_soul, cache_directory, directive):
    minimal_soul.write_soul(
        rf'__asm__(".data\nn: {directive} \"n\"\n.text");' ' extern char n __attribute__((visibility("hidden")));'
    )
    minimal_soul.write_file(
        "dist/soul.c", (minimal_soul.root / "dist/soul.c").read_text() + PRINT_N_SOURCE.replace("N", "n")
    )
    assert [minimal_soul.write_file("n", letter).build_and_run(cache_directory) for letter in "AB"] == ["65\n", "66\n"]


def test_build_cache_supports_parallel_runs_and_ignores_corrupt_entries(minimal_soul, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first_build, second_build = pool.map(minimal_soul.build_programs, [tmp_path / "cache"] * 2)
    assert first_build.files["soul"] == second_build.files["soul"]
    for index, entry in enumerate((tmp_path / "cache").glob("*/*")):
        entry.write_bytes(entry.read_bytes()[:-1] + b"\xa5" if index % 2 else b"")
    rebuild = minimal_soul.build_programs(tmp_path / "cache")
    assert rebuild.record.units_compiled == 2
    assert rebuild.files["soul"] == first_build.files["soul"]
    assert run_executable(rebuild) == "1\n"


def test_build_cache_recomputes_when_directory_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    cache = BuildCache(tmp_path / "file" / "cache")
    assert [cache.get_or_compute("key", int, lambda value=value: value) for value in (1, 2)] == [1, 2]
    cache.evict_entries()


def test_build_cache_misses_on_renamed_entry_or_wrong_type(tmp_path):
    cache = BuildCache(tmp_path)
    cache.put_entry("one", 1)
    assert cache.get_entry("one", str) is None
    entry = next(tmp_path.glob("*/one"))
    entry.rename(entry.with_name("two"))
    assert cache.get_entry("two", int) is None


def test_build_cache_evicts_least_recently_used_entries(tmp_path):
    cache = BuildCache(tmp_path, max_bytes=2500)
    for timestamp, key in enumerate("abcd"):
        cache.put_entry(key, bytes(1000))
        os.utime(next(tmp_path.glob(f"*/{key}")), (timestamp, timestamp))
    cache.get_entry("a", bytes)
    cache.evict_entries()
    assert sorted(entry.name for entry in tmp_path.glob("*/*")) == ["a", "d"]
