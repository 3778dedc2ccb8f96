"""The observed program is loaded with dlopen, which rejects some features that an executable may have."""

from support.soul_repo import get_deciding_findings, get_finding_codes
from support.soul_variants import STORE_C, assert_passes

FORGET_DEFINITION = "void engram_forget(el_val_t id) {"


def test_gate_runs_nested_function_in_boots_and_direct_calls(repo):
    """Taking its address puts a trampoline on the stack. The soul and the gate's batches both call the builtin."""
    nested_call = "el_val_t get_id(void) { return id; } el_val_t (*volatile getter)(void) = get_id; id = getter();"
    repo.replace_text(STORE_C, FORGET_DEFINITION, f"{FORGET_DEFINITION} {nested_call}")
    assert_passes(repo.run_gate())


def test_gate_is_inconclusive_with_loader_message_when_dlopen_fails(repo):
    repo.add_declarations('static __thread __attribute__((tls_model("initial-exec"))) volatile char buffer[1 << 16];')
    repo.insert_at_boot("buffer[0] = 1;")
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"sandbox.unavailable"})
    assert "static TLS block" in get_deciding_findings(result)[0].message
