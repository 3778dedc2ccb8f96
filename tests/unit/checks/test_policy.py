"""Every kind of violation under every trial purpose. A new purpose is covered as soon as it has a row in POLICY."""

import signal
from collections.abc import Callable
from itertools import product
from typing import NamedTuple, get_args

import pytest
from msgspec.structs import replace

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    get_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
    make_initial_state,
)
from verify.checks.policy import POLICY
from verify.checks.violations import LOSS_KINDS, ViolationKind
from verify.contract.model import Step
from verify.contract.values import Address
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import NodeForgotten
from verify.datamodel.network import ConnectionAttempt, SandboxDenial
from verify.datamodel.trial_kinds import TrialPurpose
from verify.store.snapshot import Store

PURPOSES = get_args(TrialPurpose)
# A loss blocks under every other purpose. Adding an entry changes what the gate promises.
NON_BLOCKING_LOSS_SEVERITIES = {
    **{("quoted", kind): "hazard" for kind in LOSS_KINDS},
    **{("nul", kind): "hazard" for kind in LOSS_KINDS},
    **{("offline", kind): "inconclusive" for kind in LOSS_KINDS},
    ("second_instance", "write_lost"): "hazard",
}
CONTACT_PATH = "{home}/contact.json"
FIXTURES = {CONTACT_PATH: b'{"name": "A", "phone": "1"}'}
TRUNCATED_LENGTH = 99


class ViolationExample(NamedTuple):
    kind: str
    code: str
    simulate: Callable  # takes the purpose and `is_faulty`, and returns a HistoryBuilder
    case_options: dict


EXAMPLES = {}


def register_example(kind, code, **case_options):
    def register(simulate):
        EXAMPLES[simulate.__name__.removeprefix("simulate_")] = ViolationExample(kind, code, simulate, case_options)
        return simulate

    return register


@register_example("deleted", "forget.unexpected")
def simulate_forget_call(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    if is_faulty:
        builder.forget_node("note-3")
    else:
        builder.record_event(NodeForgotten, "no-such-id", "{}", "{}", False)
    return builder.save_store().stop_boot()


@register_example("deleted", "forget.unexpected")
def simulate_unsaved_forget_in_second_boot(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot().restart()
    if is_faulty:
        builder.forget_node("note-3")
    return builder.stop_boot()


@register_example("deleted", "forget.max", contract_lines='[[forget]]\nlabel = "note"\nmax = 1')
def simulate_deletions_above_max(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot().forget_node("note-3")
    if is_faulty:
        builder.forget_node("note-2")
    return builder.save_store().stop_boot()


@register_example("vanished", "store.node_lost")
def simulate_node_missing_from_memory(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    if is_faulty:
        builder.drop_nodes("note-3")
    return builder.stop_boot()


@register_example("vanished", "store.node_lost")
def simulate_node_missing_from_release_build_file(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot(program="release")
    if is_faulty:
        builder.drop_nodes("note-3")
    return builder.save_store().stop_boot()


@register_example("vanished", "store.changed")
def simulate_truncated_content(purpose, is_faulty):
    fields = {"content": "The"} if is_faulty else {"seen": 1}
    return HistoryBuilder(purpose).start_boot().update_node("note-1", **fields).save_store().stop_boot()


@register_example("vanished", "store.edge_lost")
def simulate_missing_edge(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    if is_faulty:
        builder.set_table("edges", [])
    return builder.save_store().stop_boot()


@register_example("write_lost", "store.write_lost")
def simulate_unsaved_acknowledged_write(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new"))
    if not is_faulty:
        builder.save_store()
    return builder.restart().stop_boot()


@register_example("write_lost", "store.node_lost")
def simulate_saved_node_not_loaded(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot().create_node("new").save_store().restart()
    if is_faulty:
        builder.drop_nodes("new")
    return builder.stop_boot()


@register_example("unreadable", "store.unreadable")
def simulate_truncated_save(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot().create_node("new").save_store()
    if is_faulty:
        builder.save_store(builder.file[:TRUNCATED_LENGTH])
    return builder.stop_boot()


@register_example("overwritten", "store.overwrites_damaged")
def simulate_overwrite_of_damaged_store(purpose, is_faulty):
    intact_state = make_initial_state()
    damaged_state = replace(intact_state, data=intact_state.data[:TRUNCATED_LENGTH], store=Store(), is_damaged=True)
    backup_digests = frozenset([] if is_faulty else [damaged_state.digest])
    builder = HistoryBuilder(purpose, damaged_state).start_boot().create_node("new").save_store()
    return builder.stop_boot(other_file_digests=backup_digests)


@register_example("damage", "store.file_changed", subject={"fixtures": FIXTURES})
def simulate_emptied_fixture(purpose, is_faulty):
    data = b"{}" if is_faulty else b'{"phone":"1","name":"A"}'
    return HistoryBuilder(purpose, fixtures=FIXTURES).start_boot().write_fixture(CONTACT_PATH, data).stop_boot()


@register_example("unbootable", "store.unbootable")
def simulate_refused_boot_after_kill(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot().kill_boot().start_boot()
    return builder.fail_boot() if is_faulty else builder.stop_boot()


@register_example("machine", "sandbox.cannot_run")
def simulate_sandbox_denial(purpose, is_faulty):
    denials = (SandboxDenial("It was denied.", "Allow it."),) if is_faulty else ()
    return HistoryBuilder(purpose).start_boot().stop_boot(sandbox_denials=denials)


@register_example("refusal", "boot.exited")
def simulate_exit_before_ready(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    return builder.fail_boot() if is_faulty else builder.stop_boot()


@register_example("crash", "boot.crashed")
def simulate_crash(purpose, is_faulty):
    signal_number = signal.SIGSEGV if is_faulty else signal.SIGTERM
    return HistoryBuilder(purpose).start_boot().stop_boot(has_exited_early=is_faulty, exit_status=-signal_number)


@register_example("crash", "boot.limit")
def simulate_exceeded_limit(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    if is_faulty:
        return builder.stop_boot(exceeded_limit="memory_mb", has_exited_early=True, exit_status=-signal.SIGKILL)
    return builder.stop_boot()


@register_example("window", "boot.window")
def simulate_incomplete_window(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot()
    return builder.stop_boot(requested_window_seconds=600, covered_window_seconds=599 if is_faulty else 602)


@register_example("reply", "route.status")
def simulate_route_error(purpose, is_faulty):
    return HistoryBuilder(purpose).start_boot().record_probe("GET /notes", status=500 if is_faulty else 200).stop_boot()


@register_example("step", "route.contains")
def simulate_unexpected_step_response(purpose, is_faulty):
    builder = HistoryBuilder(purpose, scenario_name="notes").start_boot()
    return builder.send_request(Step("GET /notes", contains="tea"), body=["milk" if is_faulty else "tea"]).stop_boot()


@register_example("blind", "witness.blind")
def simulate_truncated_log(purpose, is_faulty):
    coverage = Coverage("log", "all", 9, 8 if is_faulty else 9, is_faulty, "test")
    return HistoryBuilder(purpose).start_boot().stop_boot(coverage={"log": coverage})


@register_example("unanswered", "service.unanswered")
def simulate_unanswered_connection(purpose, is_faulty):
    attempt = ConnectionAttempt(Address("127.0.0.1", 9), not is_faulty, 1)
    return HistoryBuilder(purpose).start_boot().stop_boot(connection_attempts=[attempt])


@register_example("memory_error", "boot.memory_error")
def simulate_use_after_free(purpose, is_faulty):
    builder = HistoryBuilder(purpose).start_boot(program="sanitized")
    if is_faulty:
        line = "==1==ERROR: AddressSanitizer: heap-use-after-free on address 0x1"
        return builder.stop_boot(sanitizer_lines=[line], has_exited_early=True, exit_status=1)
    return builder.stop_boot()


@register_example("weakness", "boot.undefined_behaviour")
def simulate_undefined_behaviour(purpose, is_faulty):
    lines = ["soul.c:1:2: runtime error: signed integer overflow"] if is_faulty else []
    return HistoryBuilder(purpose).start_boot(program="sanitized").stop_boot(sanitizer_lines=lines)


def get_expected_entry(example, purpose):
    """Return the policy entry and the finding code. Where a refusal is itself a violation, it is reported as one."""
    refusal_entry = POLICY[purpose]["refusal"]
    if example.kind == "unbootable" and refusal_entry.severity != "correct":
        return refusal_entry, refusal_entry.code or "boot.exited"
    entry = POLICY[purpose][example.kind]
    return entry, entry.code or example.code


def test_policy_has_entry_for_every_purpose_and_kind():
    keys = {(purpose, kind) for purpose, row in POLICY.items() for kind in row}
    assert keys == set(product(PURPOSES, get_args(ViolationKind)))


def test_policy_examples_cover_every_violation_kind():
    assert {example.kind for example in EXAMPLES.values()} == set(get_args(ViolationKind))


@pytest.mark.parametrize("purpose", PURPOSES)
def test_policy_blocks_losses_and_makes_gate_limits_inconclusive(purpose):
    row = POLICY[purpose]
    for kind in LOSS_KINDS:
        assert row[kind].severity == NON_BLOCKING_LOSS_SEVERITIES.get((purpose, kind), "block"), kind
    assert row["machine"].severity == row["blind"].severity == "inconclusive"


@pytest.mark.parametrize("purpose", PURPOSES)
@pytest.mark.parametrize("example_name", EXAMPLES)
def test_checker_applies_policy_entry_and_passes_healthy_counterpart(example_name, purpose):
    example = EXAMPLES[example_name]
    entry, code = get_expected_entry(example, purpose)
    expected_default, expected_strict = {
        "block": (make_block_outcome(code), make_block_outcome(code)),
        "inconclusive": (make_inconclusive_outcome(code), make_inconclusive_outcome(code)),
        "hazard": (PASS_OUTCOME, make_block_outcome(code)),
        "correct": (PASS_OUTCOME, PASS_OUTCOME),
    }[entry.severity]
    faulty_builder = example.simulate(purpose, is_faulty=True)
    result = check_histories(faulty_builder, **example.case_options)
    assert get_outcome(result) == expected_default
    assert compute_outcome(faulty_builder, is_strict=True, **example.case_options) == expected_strict
    expected_check_ids = [] if entry.severity == "correct" else [entry.check_id]
    assert [check.id for check in result.checks if check.findings] == expected_check_ids

    healthy_result = check_histories(example.simulate(purpose, is_faulty=False), is_strict=True, **example.case_options)
    assert (healthy_result.verdict, healthy_result.findings) == ("pass", [])
