"""Entries of [build] libs that name a file: `:FILE`, and paths with `..`."""

import subprocess

import pytest

from support.git_repository import commit_and_tag
from support.soul_repo import CONTRACT_PATH, get_finding_codes
from verify.base.errors import InputError
from verify.base.files import compute_sha256
from verify.base.run_resources import RunResources
from verify.build.toolchain import Toolchain
from verify.release.rebuild import build_executable

LIBRARY_SOURCE = b"int get_answer(void) { return 42; }"


def build_library(file, *options):
    file.parent.mkdir(parents=True, exist_ok=True)
    output = file.with_suffix(".o") if file.suffix == ".a" else file
    mode = "-c" if file.suffix == ".a" else "-shared"
    subprocess.run(["cc", mode, "-fPIC", "-xc", "-", "-o", output, *options], input=LIBRARY_SOURCE, check=True)
    if file.suffix == ".a":
        subprocess.run(["ar", "rcs", file, output], check=True)


def link_soul(repo, libs):
    repo.add_declarations("int get_answer(void);").insert_at_boot("if (get_answer() != 42) return 1;")
    return repo.replace_text(CONTRACT_PATH, "libs = [", "libs = [" + "".join(f'"{entry}", ' for entry in libs))


@pytest.mark.parametrize(
    ("file_name", "libs"),
    [
        ("libanswer.so", ["-L../lib", "answer", "-Wl,-rpath,{parent}/lib"]),
        ("libanswer.so", ["-L../lib", "answer", "-Wl,-rpath,{parent}/repo/dist/../../lib"]),
        ("libanswer.so", ["-L../lib", "answer", "-Wl,-rpath,$ORIGIN/../../lib"]),
        ("libanswer.so.1", ["../lib/libanswer.so.1", "-Wl,-rpath,{parent}/lib"]),
        ("libanswer.so", ["-L/usr/lib/../..{parent}/lib", "answer", "-Wl,-rpath,{parent}/lib"]),
    ],
)
def test_gate_loads_shared_library_with_parent_directory_in_path(repo, file_name, libs):
    parent = repo.root.parent
    build_library(parent / "lib" / file_name, f"-Wl,-soname,{file_name}")
    result = link_soul(repo, [entry.format(parent=parent) for entry in libs]).run_gate(smoke=True)
    assert (result.verdict, get_finding_codes(result)) == ("pass", set()), result.findings[0]


@pytest.mark.parametrize("libs", [["-L../lib", ":libanswer.a"], ["-L..", ":lib/libanswer.a"], ["../lib/libanswer.a"]])
def test_builder_links_and_records_static_library_by_file_name(minimal_soul, cache_directory, libs):
    archive = minimal_soul.root.parent / "lib/libanswer.a"
    build_library(archive)
    minimal_soul.write_soul("int get_answer(void);\nint main(void) { show(get_answer()); return 0; }").write_contract(
        libs=libs
    )
    assert minimal_soul.build_and_run(cache_directory) == "42\n"
    with RunResources() as run_resources:
        libraries = build_executable(minimal_soul.contract, Toolchain(minimal_soul.contract, run_resources)).libraries
    recorded_libraries = {(library.name, library.is_shared, library.sha256) for library in libraries}
    assert ("libanswer.a", False, compute_sha256(archive.read_bytes())) in recorded_libraries


def test_builder_rejects_missing_library_file_name(minimal_soul, cache_directory):
    with pytest.raises(InputError, match=r"the library `libabsent\.a` is not installed"):
        minimal_soul.write_contract(libs=[":libabsent.a"]).build_programs(cache_directory)


def test_gate_rejects_relative_shared_library_without_soname(repo):
    build_library(repo.root.parent / "lib/libanswer.so")
    with pytest.raises(InputError, match=r"`\.\./lib/libanswer\.so` has no soname"):
        link_soul(repo, ["../lib/libanswer.so"]).run_gate(smoke=True)


def test_gate_links_previous_release_with_library_outside_repository(repo):
    build_library(repo.root.parent / "lib/libanswer.a")
    result = commit_and_tag(link_soul(repo, ["../lib/libanswer.a"]), "v1").run_gate(smoke=True, previous="v1")
    assert (result.verdict, get_finding_codes(result)) == ("pass", set())
