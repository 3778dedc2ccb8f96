"""Whole gate runs on runtimes whose result depends on how the sandbox answers a system call."""

from support.soul_repo import get_finding_codes
from support.soul_variants import SYSTEM_C


def test_gate_does_not_pass_runtime_that_calls_fsync_on_closed_descriptor(repo):
    repo.replace_text(SYSTEM_C, " && !fflush(file) && !fsync(descriptor);", ";")
    repo.replace_text(SYSTEM_C, "written = written && !rename(", "written = written && !fsync(descriptor) && !rename(")
    assert repo.run_gate().verdict != "pass"


def test_gate_passes_runtime_that_saves_with_syncfs(repo):
    repo.replace_text(SYSTEM_C, "!fflush(file) && !fsync(descriptor)", "!fflush(file) && !syncfs(descriptor)")
    assert repo.run_gate().verdict == "pass"


def test_gate_names_system_call_that_sandbox_denies(repo):
    repo.add_declarations("long syscall(long, ...);")
    repo.insert_at_boot("syscall(425, 8, 0);")
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"sandbox.cannot_run"})
    assert "`io_uring_setup`" in result.findings[0].message
