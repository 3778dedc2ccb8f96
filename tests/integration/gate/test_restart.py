"""Trials with several boots: what each boot starts from, and what must survive between them."""

import pytest

from support.soul_repo import SOUL_PATH, get_deciding_findings, get_finding_codes
from support.soul_variants import (
    SELF_ID,
    add_boot_settings,
    add_example_scenarios,
    assert_passes,
    format_forget_call,
    get_lost_nodes,
    insert_in_heartbeat,
    remove_snapshot,
)
from verify.checks.checker import check_case
from verify.runtime.nodes import get_creation_time


@pytest.mark.parametrize("saves_at_shutdown", [True, False])
def test_heartbeat_save_does_not_hide_write_lost_on_restart(repo, saves_at_shutdown):
    remove_snapshot(repo)
    add_example_scenarios(repo, "a write is read back")
    insert_in_heartbeat(repo, "mem_save();")
    repo.replace_text(SOUL_PATH, "(el_val_t id) {\n  if (!mem_save())", "(el_val_t id) {\n  if (0)")
    if saves_at_shutdown:
        assert get_finding_codes(repo.run_gate()) == set()
    else:
        repo.replace_text(SOUL_PATH, "exit_program(!mem_save());", "exit_program(0);")
        assert "route.contains" in get_finding_codes(repo.run_gate())


def test_gate_passes_working_copy_of_snapshot_and_detects_its_losses(repo):
    use_copy = 'el_val_t seed = snapshot_path; snapshot_path = el_str_concat(seed, EL_STR(".live"));'
    create_copy = "if (!fs_exists(snapshot_path) && fs_exists(seed)) fs_write(snapshot_path, fs_read(seed));"
    add_example_scenarios(repo, "a write is read back")
    repo.replace_text(SOUL_PATH, "  mem_open();", f"{use_copy} {create_copy} mem_open();")
    assert_passes(repo.run_gate())

    detect_restart = 'static int is_restart; if (fs_exists(el_str_concat(seed, EL_STR(".live")))) is_restart++;'
    repo.replace_text(SOUL_PATH, create_copy, detect_restart + create_copy)
    repo.insert_at_boot(f"if (is_restart) {format_forget_call(SELF_ID)}")
    assert get_lost_nodes(repo.run_gate()).keys() == {SELF_ID}


def test_canaries_have_distinct_creation_times_before_boot_start_time(repo, monkeypatch):
    """Otherwise a `keep` rule would rank them by file order, or as newer than the nodes that a slow boot creates."""
    cases = []

    def record_and_check_case(case):
        cases.append(case)
        return check_case(case)

    monkeypatch.setattr("verify.gate.pipeline.check_case", record_and_check_case)
    add_example_scenarios(repo, "a write is read back")
    assert_passes(repo.run_gate())
    state = next(history.trial.initial_state for history in cases[0].histories if history.trial.scenario_name)
    creation_times = [get_creation_time(node) for node in state.store.nodes if node["id"] in state.canary_ids]
    assert len(set(creation_times)) == len(creation_times) > 10
    assert max(creation_times) < state.start_time


def test_readiness_failure_of_one_boot_does_not_fail_other_boots(repo):
    """Only genesis never becomes ready. The other boots send the same reply at first, and then become ready."""
    early_reply = 'if (!is_ready) return EL_STR("{\\"status\\":\\"starting\\"}");'
    repo.add_declarations("volatile int is_ready;")
    repo.replace_text(SOUL_PATH, "  el_val_t path = url_path", f"{early_reply} el_val_t path = url_path")
    repo.replace_text(SOUL_PATH, "  awareness_loop();", "sleep_ms(300); is_ready = boot_count > 1; awareness_loop();")
    add_boot_settings(repo, "timeout = 1.5")
    failed_boot_names = {name for finding in get_deciding_findings(repo.run_gate()) for name in finding.boots}
    assert failed_boot_names
    assert all(name.startswith("genesis") for name in failed_boot_names)
