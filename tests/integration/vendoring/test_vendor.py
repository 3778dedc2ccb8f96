import codecs
import itertools
import shutil
import signal
import subprocess
import sys

import pytest

from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH
from verify.base.errors import InputError, RefusedError
from verify.checks.preflight.pin import check_pin
from verify.contract.lock import load_lock, read_runtime_files
from verify.vendoring.install import install_runtime, plan_install

OLD_VERSION = "v1.0.0-20260501"
NEW_VERSION = "v1.1.0"
LOCK_PATH = "soul-contract.lock"
RUNTIME_SOURCE = """#include "el_runtime.h"
static int helper(void) { return 1; }
int unchanged(int a) { return a + sizeof __FILE__; }
int edited(void) { return 2; }
int indirect(void) { return helper(); }
int wider(int a) { return a; }
int unused(void) { return 0; }
"""


@pytest.fixture
def minimal_repo(repo):
    """A repository with a minimal soul and runtime, and the example's contract."""
    shutil.rmtree(repo.root / RUNTIME_PATH)
    (repo.root / LOCK_PATH).unlink()
    (repo.root / "dist/soul.c").write_text('#include "el_runtime.h"\nint main(void) { return unchanged(1); }\n')
    repo.replace_text(CONTRACT_PATH, "builtins = [", "# builtins = [")
    vendor_runtime(repo, RUNTIME_SOURCE, OLD_VERSION)
    return repo


def write_runtime_source(repo, code):
    directory = repo.root.parent / "new runtime é"
    directory.mkdir(exist_ok=True)
    (directory / "el_runtime.c").write_text(code)
    (directory / "el_runtime.h").write_text("int unchanged();\n")
    return str(directory)


def vendor_runtime(repo, code, version, replace=False, allow_missing=False):
    plan = plan_install(
        repo.contract, write_runtime_source(repo, code), version, None, replace=replace, allow_missing=allow_missing
    )
    install_runtime(plan)
    return plan


def is_pin_valid(repo):
    contract = repo.contract
    files = read_runtime_files(repo.root / contract.runtime.path)
    return check_pin(contract, contract.runtime.path, load_lock(contract.lock_file), files).outcome == "pass"


def test_vendor_installs_new_version_in_sibling_directory_and_gate_passes(repo, tmp_path):
    new_runtime = shutil.copytree(repo.root / RUNTIME_PATH, tmp_path / "el")
    with (new_runtime / "el_runtime.c").open("a") as stream:
        stream.write("el_val_t new_builtin(void) { return 1; }\n")
    repo.replace_text(CONTRACT_PATH, f'version = "{OLD_VERSION}"', f'version   = "{OLD_VERSION}"  # reviewed, é')
    repo.replace_text(CONTRACT_PATH, "\n", "\r\n")
    file = repo.root / CONTRACT_PATH
    original_contract = codecs.BOM_UTF8 + file.read_bytes()
    file.write_bytes(original_contract)
    file.chmod(0o664)
    old_files = read_runtime_files(repo.root / RUNTIME_PATH)
    process = repo.run_cli("vendor", new_runtime, "--version", NEW_VERSION)
    assert process.returncode == 0, process.stderr
    assert "1 added, 0 removed, 0 changed\n  added    new_builtin\n" in process.stdout
    assert file.read_bytes() == original_contract.replace(OLD_VERSION.encode(), NEW_VERSION.encode())
    assert file.stat().st_mode & 0o777 == 0o664
    assert read_runtime_files(repo.root / RUNTIME_PATH) == old_files
    assert repo.run_gate().verdict == "pass"


def test_vendor_installs_first_runtime_at_contract_path_idempotently(minimal_repo):
    assert is_pin_valid(minimal_repo)
    assert minimal_repo.contract.runtime.path == RUNTIME_PATH
    before = read_runtime_files(minimal_repo.root)
    vendor_runtime(minimal_repo, RUNTIME_SOURCE, OLD_VERSION)
    assert read_runtime_files(minimal_repo.root) == before


def test_vendor_reports_signature_code_and_dependency_changes_but_not_formatting(minimal_repo):
    code = RUNTIME_SOURCE.replace("return 1", "return 3").replace("return 2", "return 4").replace("unused", "added")
    code = code.replace("wider(int a)", "wider(int a, double b)")
    code = code.replace("a + sizeof", "a+ /* c */" + "\n" * 20 + "sizeof")
    changes = vendor_runtime(minimal_repo, code, NEW_VERSION).builtin_changes
    assert (changes.added, changes.removed) == (("added",), ("unused",))
    assert changes.changed == {
        "edited": "its code",
        "indirect": "through helper",
        "wider": "signature (a) became (a, double b)",
    }


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("int unchanged", "int renamed", "does not define unchanged, called by main"),
        ("unchanged(int a)", "unchanged(int a, int b)", "the soul passes 1, the runtime takes 2"),
        ("unused", "added", "does not define unused"),
    ],
)
def test_vendor_rejects_incompatible_runtime_without_allow_missing(minimal_repo, old, new, expected_message):
    minimal_repo.replace_text(CONTRACT_PATH, "# builtins = [", 'builtins = ["unused"] # ')
    before = read_runtime_files(minimal_repo.root)
    with pytest.raises(RefusedError, match=expected_message):
        vendor_runtime(minimal_repo, RUNTIME_SOURCE.replace(old, new), NEW_VERSION, replace=True)
    assert read_runtime_files(minimal_repo.root) == before
    vendor_runtime(minimal_repo, RUNTIME_SOURCE.replace(old, new), NEW_VERSION, allow_missing=True)
    assert is_pin_valid(minimal_repo)
    assert minimal_repo.contract.runtime.version == NEW_VERSION


def test_vendor_rejects_changed_content_of_pinned_version_without_replace(minimal_repo):
    before = read_runtime_files(minimal_repo.root)
    code = RUNTIME_SOURCE + "int more;"
    process = minimal_repo.run_cli(
        "vendor", write_runtime_source(minimal_repo, code), "--version", "1.0.0-20260501", "--allow-missing"
    )
    assert process.returncode == 1
    assert f"already pinned in {LOCK_PATH}, with other content: el_runtime.c" in process.stderr
    assert (
        minimal_repo.run_cli(
            "vendor", write_runtime_source(minimal_repo, code), "--version", NEW_VERSION, "--dry-run"
        ).returncode
        == 0
    )
    assert read_runtime_files(minimal_repo.root) == before
    assert vendor_runtime(minimal_repo, code, OLD_VERSION, replace=True).path.startswith(f"{RUNTIME_PATH}+")
    assert is_pin_valid(minimal_repo)
    assert (minimal_repo.root / RUNTIME_PATH / "el_runtime.c").read_text() == RUNTIME_SOURCE
    assert vendor_runtime(minimal_repo, code, NEW_VERSION).path == f"vendor/el-runtime/{NEW_VERSION}"
    with pytest.raises(RefusedError, match=f"already in {RUNTIME_PATH}"):
        vendor_runtime(minimal_repo, code, OLD_VERSION)


def test_vendor_replaces_damaged_runtime_with_pinned_content(minimal_repo):
    (minimal_repo.root / RUNTIME_PATH / "el_runtime.h").unlink()
    assert not vendor_runtime(minimal_repo, RUNTIME_SOURCE, OLD_VERSION).builtin_changes.has_baseline
    assert is_pin_valid(minimal_repo)


@pytest.mark.parametrize("version", ["latest", "main", "../1", ""])
def test_vendor_rejects_invalid_version(repo, version):
    with pytest.raises(InputError, match="is not a version"):
        vendor_runtime(repo, RUNTIME_SOURCE, version)


# Runs the CLI, and kills its own process before write number argv[1], counted from 0, under the working directory.
KILL_BEFORE_WRITE_SCRIPT = """
import os, signal, sys
from verify.cli import main
remaining_write_count = int(sys.argv.pop(1))
root = os.getcwd()
def kill_before_write(event, arguments):
    global remaining_write_count
    is_write = event == "os.rename" or (event == "open" and arguments[2] & os.O_CREAT)
    if is_write and str(arguments[0]).startswith(root):
        if remaining_write_count == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        remaining_write_count -= 1
sys.addaudithook(kill_before_write)
sys.exit(main())
"""


def test_vendor_preserves_old_runtime_and_resumes_after_sigkill_before_each_write(minimal_repo, tmp_path):
    original_root = shutil.copytree(minimal_repo.root, tmp_path / "original")
    code = RUNTIME_SOURCE + "int more;"
    for write_count in itertools.count():
        arguments = ["vendor", write_runtime_source(minimal_repo, code), "--version", NEW_VERSION]
        command = [sys.executable, "-c", KILL_BEFORE_WRITE_SCRIPT, str(write_count), *arguments]
        status = subprocess.run(command, cwd=minimal_repo.root, capture_output=True, timeout=60).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert read_runtime_files(minimal_repo.root / RUNTIME_PATH) == read_runtime_files(original_root / RUNTIME_PATH)
        assert (minimal_repo.root / LOCK_PATH).read_bytes() == (original_root / LOCK_PATH).read_bytes()
        assert is_pin_valid(minimal_repo) == (minimal_repo.contract.runtime.version == OLD_VERSION)
        vendor_runtime(minimal_repo, code, NEW_VERSION)
        assert is_pin_valid(minimal_repo)
        runtime_directories = (minimal_repo.root / RUNTIME_PATH).parent.iterdir()
        assert sorted(directory.name for directory in runtime_directories) == [OLD_VERSION, NEW_VERSION]
        shutil.rmtree(minimal_repo.root)
        shutil.copytree(original_root, minimal_repo.root)
    assert write_count >= 7
