"""The files of a Python installation that the sandbox exposes to the cffi worker."""

import subprocess
from pathlib import Path

from support.soul_repo import CONTRACT_PATH, SOUL_PATH
from verify.build.artifacts import find_cffi_backend
from verify.runner.interpreter import list_interpreter_files

OPENSSL_VERSION_CHECK = """
#include <openssl/crypto.h>
#include <stdlib.h>
__attribute__((constructor)) static void check_openssl_version(void) {
    if (OpenSSL_version_num() != OPENSSL_VERSION_NUMBER) abort();
}
"""


def test_list_interpreter_files_returns_only_loaded_libraries_by_their_loader_path(tmp_path):
    prefix = tmp_path / "a prefix"
    prefix_link = tmp_path / "link"
    (prefix / "lib").mkdir(parents=True)
    prefix_link.symlink_to(prefix)
    for name in ("required", "unrelated"):
        command = ["gcc", "-shared", "-xc", "-", "-o", prefix / "lib" / f"lib{name}.so"]
        subprocess.run(command, input=b"int value;", check=True)
    executable = prefix / "python"
    link_flags = [f"-L{prefix}/lib", f"-Wl,--no-as-needed,-rpath,{prefix_link}/lib", "-lrequired"]
    subprocess.run(["gcc", "-xc", "-", "-o", executable, *link_flags], input=b"int main(void) {}", check=True)

    files = list_interpreter_files(executable, Path(find_cffi_backend()))

    assert {path for path in files if path.is_relative_to(tmp_path)} == {executable, prefix_link / "lib/librequired.so"}


def test_cffi_worker_loads_the_library_that_the_soul_was_linked_against(repo, sandbox):
    repo.replace_text(CONTRACT_PATH, '"pthread", "m"', '"pthread", "m", "crypto"')
    repo.append_text(SOUL_PATH, OPENSSL_VERSION_CHECK)
    assert repo.run_gate(sandbox=sandbox.backend.name).verdict == "pass"
