"""Histories in which two releases alternate on one home directory."""

import signal

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    format_accept_entry,
    get_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
    make_previous_release,
    run_release_boot,
)
from verify.contract.model import ForgetRule, Step
from verify.datamodel.network import SandboxDenial

ROLLBACK_LOSS = make_block_outcome("release.rollback_loss")
UNEXPECTED_DELETION = make_block_outcome("forget.unexpected")
MAX_ONE_NOTE = '[[forget]]\nlabel = "note"\nmax = 1'
LOSSES = {
    "forget": lambda builder: builder.forget_node("note-3"),
    "node": lambda builder: builder.drop_nodes("note-3"),
    "content": lambda builder: builder.update_node("note-1", content="The"),
    "edge": lambda builder: builder.set_table("edges", []),
}


def check_releases(**actions):
    return compute_outcome(previous=make_previous_release(**actions))


def test_rollback_analysis_passes_two_healthy_releases():
    result = check_histories(previous=make_previous_release(), is_strict=True)
    assert (get_outcome(result), result.findings) == (PASS_OUTCOME, [])
    assert [check.id for check in result.checks if "v1" in check.summary] == ["upgrade", "rollback"]


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_rollback_analysis_blocks_loss_unless_control_has_it(loss):
    assert check_releases(rollback=loss) == ROLLBACK_LOSS
    assert check_releases(second_upgrade=loss) == ROLLBACK_LOSS
    assert compute_outcome(previous=make_previous_release(rollback=loss, control=loss), is_strict=True) == PASS_OUTCOME


@pytest.mark.parametrize(
    ("rollback_loss", "control_loss"),
    [("node", "content"), ("edge", "forget"), ("content", "edge"), ("forget", "edge")],
)
def test_rollback_analysis_blocks_loss_of_another_kind_than_in_control(rollback_loss, control_loss):
    assert check_releases(rollback=LOSSES[rollback_loss], control=LOSSES[control_loss]) == ROLLBACK_LOSS


def test_rollback_analysis_blocks_loss_of_another_node_than_in_control():
    assert (
        check_releases(rollback=lambda builder: builder.drop_nodes("note-2"), control=LOSSES["node"]) == ROLLBACK_LOSS
    )


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_rollback_analysis_blocks_upgrade_loss_even_if_control_has_it(loss):
    result = check_histories(previous=make_previous_release(upgrade=loss, control=loss))
    assert [check.id for check in result.checks if check.outcome == "block"] == ["upgrade"]


@pytest.mark.parametrize(("boot_name", "expected"), [("rollback", PASS_OUTCOME), ("upgrade", UNEXPECTED_DELETION)])
def test_accept_covers_rollback_loss_but_not_upgrade_loss(boot_name, expected):
    contract_lines = format_accept_entry("release.rollback_loss") + format_accept_entry("forget.unexpected")
    previous = make_previous_release(**{boot_name: LOSSES["forget"]})
    assert compute_outcome(previous=previous, contract_lines=contract_lines) == expected


def test_rollback_analysis_applies_each_release_contract():
    forget = LOSSES["forget"]
    assert compute_outcome(previous=make_previous_release(rollback=forget, contract_lines=MAX_ONE_NOTE)) == PASS_OUTCOME
    assert compute_outcome(previous=make_previous_release(rollback=forget), contract_lines=MAX_ONE_NOTE) == PASS_OUTCOME
    previous = make_previous_release(upgrade=forget, contract_lines=MAX_ONE_NOTE)
    assert compute_outcome(previous=previous) == UNEXPECTED_DELETION


def test_rollback_analysis_blocks_dropped_field_unless_restored_or_volatile():
    def add_field(builder):
        builder.update_node("note-1", source="a letter")

    def remove_field(builder):
        builder.remove_field("note-1", "source")

    assert check_releases(upgrade=add_field, rollback=remove_field, second_upgrade=add_field) == PASS_OUTCOME
    previous = make_previous_release(upgrade=add_field, rollback=remove_field)
    assert compute_outcome(previous=previous) == ROLLBACK_LOSS
    assert compute_outcome(previous=previous, contract_lines='[store]\nvolatile = ["source"]') == PASS_OUTCOME


def test_rollback_analysis_blocks_upgrade_that_does_not_start():
    assert check_releases(upgrade=HistoryBuilder.fail_boot) == make_block_outcome("boot.exited")


def test_rollback_analysis_reports_broken_previous_release_as_hazard():
    previous = make_previous_release(control=lambda builder: builder.fail_boot(exit_status=-signal.SIGABRT))
    assert compute_outcome(previous=previous) == PASS_OUTCOME
    assert compute_outcome(previous=previous, is_strict=True) == make_inconclusive_outcome("release.previous_broken")


@pytest.mark.parametrize("boot_name", ["upgrade", "rollback", "second_upgrade", "control"])
def test_rollback_analysis_is_inconclusive_after_sandbox_denial(boot_name):
    denials = (SandboxDenial("It was denied.", "Allow it."),)
    previous = make_previous_release(**{boot_name: lambda builder: builder.stop_boot(sandbox_denials=denials)})
    assert check_histories(previous=previous).verdict == "inconclusive"


def test_rollback_analysis_is_inconclusive_without_memory_dump():
    previous = make_previous_release(rollback=lambda builder: builder.stop_boot(missing_witness="memory"))
    assert check_histories(previous=previous).verdict == "inconclusive"


@pytest.mark.parametrize(("replays_journal", "expected"), [(True, ROLLBACK_LOSS), (False, PASS_OUTCOME)])
def test_rollback_analysis_blocks_lost_write_only_if_plain_restart_keeps_it(replays_journal, expected):
    def write_without_saving(trial_name):
        builder = HistoryBuilder("rollback", name=trial_name).start_boot(eg_diag=False)
        return builder.send_request("POST /notes", lambda builder: builder.create_node("new")).stop_boot()

    rolled_back = run_release_boot(write_without_saving("rolled back"), "previous")
    restarted = write_without_saving("restarted")
    restarted.start_boot(loads=restarted.serialize_memory() if replays_journal else None, eg_diag=False).stop_boot()
    assert check_releases(single_write_histories=[(rolled_back.history, restarted.history)]) == expected


@pytest.mark.parametrize(
    ("rules", "expected"), [((ForgetRule(label="note", max=1),), PASS_OUTCOME), ((), ROLLBACK_LOSS)]
)
def test_rollback_analysis_relaxes_step_max_for_repeated_scenario(rules, expected):
    def delete_two_notes(builder):
        step = Step("DELETE /notes", forget=rules)
        builder.send_request(step, lambda builder: builder.forget_nodes("note-2", "note-3"))

    assert check_releases(rollback=delete_two_notes) == expected


@pytest.mark.parametrize(
    ("deleted_ids", "expected"),
    [
        (("backlog-1", "backlog-2", "note-3"), PASS_OUTCOME),
        (("backlog-1", "note-2", "note-3"), make_block_outcome("forget.max")),
    ],
)
def test_rollback_analysis_excludes_previous_release_backlog_from_max(deleted_ids, expected):
    previous = make_previous_release(
        before_upgrade=lambda builder: builder.create_node("backlog-1").create_node("backlog-2"),
        upgrade=lambda builder: builder.forget_nodes(*deleted_ids),
    )
    assert compute_outcome(previous=previous, contract_lines=MAX_ONE_NOTE) == expected
