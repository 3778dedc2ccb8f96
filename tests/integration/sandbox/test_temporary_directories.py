import secrets
from pathlib import Path

import pytest

from support.sandbox_runner import SandboxRunner, compile_program
from verify.sandbox.interface import TEMPORARY_DIRECTORIES

LIBC_CALLS_SOURCE = r"""
#include <assert.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
int main(void) {
    char file[] = "/tmp/aXXXXXX.json";
    char directory[] = "/var/tmp/bXXXXXX";
    assert(mkstemps(file, 5) >= 0 && !access(file, W_OK) && realpath(file, NULL) && !remove(file));
    assert(mkdtemp(directory) == directory && !rmdir(directory));
    assert(fputs("x", tmpfile()) >= 0);
    assert(shm_open("/c", O_CREAT | O_RDWR, 0600) >= 0 && !access("/dev/shm/c", R_OK) && !shm_unlink("/c"));
    assert(freopen("/tmp/kept", "w", stdout) && puts("x") && !fflush(stdout));
    execle("/bin/sh", "sh", "-c", "test -s /tmp/kept", NULL, (char *[]){NULL});
    return 1;
}
"""
RAW_SYSCALL_SOURCE = """
#include <fcntl.h>
#include <sys/syscall.h>
int main(int argc, char **argv) {
    return syscall(SYS_openat, AT_FDCWD, argv[1], O_CREAT | O_WRONLY, 0600) < 0;
}
"""


@pytest.mark.parametrize("directory", TEMPORARY_DIRECTORIES)
def test_temporary_directory_is_shared_with_children_and_not_with_the_host(sandbox_runner, directory):
    path = f"{directory}/{secrets.token_hex(8)}"
    shell_script = f"""set -e; mkdir -p {path}/a/b "$PWD/c/d"; test -d c/d; cp {path}.txt {path}/a; chmod 700 {path}/a
        cd {path}; mv a/*.txt {path}/moved; ln -s {path}/moved link; sed -i s/one/two/ {path}/moved
        curl -sS -o {path}/fetched file://{path}/link; env -i /bin/cat {path}/fetched; ls {path}
        cd /; rm -r {path}"""
    process = sandbox_runner.run_script(f"""
        with open("{path}.txt", "w") as writer:
            writer.write("one ")
        assert os.system({shell_script!r}) == 0 and not os.path.exists("{path}")
    """)
    assert sandbox_runner.output.split() == [b"two", b"a", b"fetched", b"link", b"moved"]
    assert not process.denials and not Path(f"{path}.txt").exists()
    SandboxRunner(sandbox_runner.sandbox).run_script(f"assert not os.path.exists('{path}.txt')")


@pytest.mark.parametrize("flags", [(), ("-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64")])
def test_redirect_library_supports_libc_temporary_file_functions(sandbox_runner, tmp_path, flags):
    program = compile_program(tmp_path, LIBC_CALLS_SOURCE, *flags)
    assert not sandbox_runner.run_script(f"os.execv({str(program)!r}, ['soul'])", readable_paths=[program]).denials


def test_landlock_reports_a_denial_for_a_call_that_bypasses_libc(sandbox_factory, tmp_path):
    program = compile_program(tmp_path, RAW_SYSCALL_SOURCE)
    host_path = Path("/tmp", secrets.token_hex(8))
    script = f"os.execv({str(program)!r}, ['soul', {str(host_path)!r}])"
    runner = SandboxRunner(sandbox_factory("landlock"))
    (denial,) = runner.run_script(script, expected_status=1, readable_paths=[program]).denials
    assert "/tmp" in denial.cause and "bubblewrap" in denial.remedy and not host_path.exists()


def test_landlock_reports_no_denial_for_reading_a_file_in_the_run_directory(sandbox_factory):
    runner = SandboxRunner(sandbox_factory("landlock"))
    program_path = runner.sandbox.run_resources.directory / "program.txt"
    program_path.write_text("content")
    script = f"assert open({str(program_path)!r}).read() == 'content'"
    assert not runner.run_script(script, readable_paths=[program_path], on_file_call=lambda call: None).denials


def test_landlock_abi_1_reports_a_denial_for_a_rename_between_directories(sandbox_factory):
    runner = SandboxRunner(sandbox_factory("landlock"))
    runner.sandbox.backend.abi_version = 1
    assert not runner.run_script("os.mkdir('in'); open('a', 'w'); os.rename('a', 'b')").denials
    (denial,) = runner.run_script("assert not call_succeeds(os.rename, 'b', 'in/b')").denials
    assert "ABI 1" in denial.cause
