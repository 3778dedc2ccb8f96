"""Find the build scripts that reference an unpinned runtime, and ignore all other mentions of a runtime."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.minimal_soul import MinimalSoul
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SoulRepo, get_finding_codes
from verify.build.unpinned_runtimes import find_unpinned_runtimes
from verify.contract.lock import read_runtime_files

OLD = "vendor/el-runtime/v0.9.0"
# Line 2 of each file references an unpinned runtime.
STALE_FILES = {
    "Dockerfile": f"FROM debian:12\nCOPY {OLD} /src/rt",
    "deploy/Dockerfile.prod": "\nFROM registry.example/el-runtime:latest AS rt",
    "Containerfile": "ARG RT=v0.9.0\nCOPY vendor/el-runtime/${RT}/ /rt",
    "Makefile": f"\r\n\tcc -I{OLD} dist/soul.c\r\n",
    "build.mk": "V := v1.0.0-20260401\nRT = vendor/el-runtime/$(V)",
    "scripts/build": '#!/usr/bin/env bash\necho building && cc "$ROOT/stale/el_runtime.c" dist/soul.c',
    "scripts/fetch.sh": "\ncurl -O https://me:hunter2@example.com/el/raw/main/el_runtime.c?token=hunter2",
    "scripts/sibling.sh": "\ncc ../../el/runtime/el_runtime.c dist/soul.c",
    "CMakeLists.txt": "\nadd_executable(soul dist/soul.c stale/el_runtime.c)",
    ".gitea/workflows/build.yml": "env:\n  EL_RUNTIME_VERSION: latest",
}
VALID_FILES = {
    "README.md": f"cc {OLD}/el_runtime.c",
    "CHANGELOG": f"#!/bin/sh\n{OLD}",
    "changelog.yml": f"- was {OLD}",
    "Dockerfile.md": OLD,
    "docs/upgrade.sh": f"cc {OLD}/el_runtime.c",
    f"other/{CONTRACT_PATH}": "",
    "other/Makefile": f"cc {OLD}/el_runtime.c",
    "tools/verify-soul-contract/x.sh": f"cc {OLD}/el_runtime.c",
    "ok.dockerfile": f"# was {OLD}\nFROM model-runtime:2.0\nCOPY . .\nCOPY {RUNTIME_PATH} /rt\nRUN cc /rt/el_runtime.c",
    "ok.sh": f"""cc -I{RUNTIME_PATH} ./{RUNTIME_PATH}/el_runtime.c  # not {OLD}
        echo "upgraded from {OLD}"; rm -rf {OLD}
        cc "$RT/el_runtime.c" vendor/el-runtime/$V/el_runtime.c vendor/el-runtime/*/el_runtime.c
        cc same/el_runtime.c build/el_runtime.c
        curl -O https://example.com/el-runtime-1.0.0-20260501.tar.gz
        verify-soul-contract vendor https://example.com/el-runtime-v2.0.0.zip --version v2.0.0""",
    ".github/workflows/ok.yml": f"- name: Replace {OLD}\n  env:\n    EL_RUNTIME_VERSION: v1.0.0-20260501",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())


def find_stale_locations(repo):
    references = find_unpinned_runtimes(repo.contract, RUNTIME_PATH, read_runtime_files(repo.root / RUNTIME_PATH))
    assert "hunter2" not in str(references)
    return {(location.file, location.line) for location in references}


@pytest.mark.parametrize("is_git_repository", [False, True])
def test_find_unpinned_runtimes_reports_exactly_the_stale_lines(repo, is_git_repository):
    pinned_source = (repo.root / RUNTIME_PATH / "el_runtime.c").read_text()
    write_files(
        repo.root, STALE_FILES | VALID_FILES | {"stale/el_runtime.c": "int old;", "same/el_runtime.c": pinned_source}
    )
    if is_git_repository:
        write_files(repo.root, {".gitignore": "/tmp/", "tmp/Makefile": OLD})
        subprocess.run(["git", "init", "-q"], cwd=repo.root, check=True)
    assert find_stale_locations(repo) == {(name, 2) for name in STALE_FILES}


def test_find_unpinned_runtimes_ignores_other_souls_in_parent_directory_script(tmp_path):
    repo = SoulRepo(tmp_path / "souls/a")
    write_files(
        tmp_path, {"Dockerfile": f"COPY souls/b/{OLD} /b\nCOPY souls/a/{OLD} /a\nCOPY souls/a/{RUNTIME_PATH} /a"}
    )
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert find_stale_locations(repo) == {("../../Dockerfile", 2)}


def test_stale_reference_is_printed_by_vendor_and_is_a_hazard_until_accepted(repo):
    write_files(repo.root, {"Dockerfile": f"COPY {RUNTIME_PATH} /rt"})
    process = repo.run_cli("vendor", RUNTIME_PATH, "--version", "v1.1.0")
    assert process.returncode == 0
    assert "Dockerfile:1 still names" in process.stdout
    assert get_finding_codes(repo.run_gate(strict=True)) == {"pin.other_runtime"}
    repo.insert_at_boot("no_such_builtin();")  # makes the following runs stop soon after the pin check
    assert get_finding_codes(repo.run_gate()) == {"builtin.missing"}
    repo.append_text(
        CONTRACT_PATH, '[[accept]]\ncode = "pin.other_runtime"\nreason = "the old image"\nexpires = 2099-01-01'
    )
    assert get_finding_codes(repo.run_gate(strict=True)) == {"builtin.missing"}


def test_find_unpinned_runtimes_handles_arbitrary_text(tmp_path):
    soul = MinimalSoul(tmp_path)
    contract = soul.contract
    files = read_runtime_files(tmp_path / "rt")
    tokens = [*"$({})=/\\\n #\"'.:é", "el-runtime", "el_runtime.c", "v1", "latest", "://", "..", "x" * 300, "9" * 5000]

    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.lists(st.sampled_from(tokens), max_size=12).map("".join))
    def check_script(text):
        soul.write_file("build.sh", text)
        line_count = text.count("\n") + 1
        assert all(1 <= location.line <= line_count for location in find_unpinned_runtimes(contract, "rt", files))

    check_script()
