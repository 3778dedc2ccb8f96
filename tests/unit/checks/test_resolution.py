"""Accept entries apply before deduplication, so an accepted violation never hides another."""

from itertools import product

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    format_accept_entry,
    get_outcome,
    make_block_outcome,
)

UNEXPECTED_DELETION = make_block_outcome("forget.unexpected")


def delete_node(purpose, function, node_id="note-3"):
    builder = HistoryBuilder(purpose, name=f"{purpose} trial of {function}")
    return builder.start_boot().forget_node(node_id, by=function).stop_boot()


@pytest.mark.parametrize("second_node_id", ["note-3", "note-2"])
@pytest.mark.parametrize(("first_purpose", "second_purpose"), list(product(("long", "calendar", "kill"), repeat=2)))
def test_checker_blocks_second_function_when_accept_names_first(first_purpose, second_purpose, second_node_id):
    builders = [delete_node(first_purpose, "tidy"), delete_node(second_purpose, "purge", second_node_id)]
    accept_first = format_accept_entry("forget.unexpected", "tidy")
    result = check_histories(*builders, contract_lines=accept_first)
    assert get_outcome(result) == UNEXPECTED_DELETION
    assert [finding.functions[0] for finding in result.findings if not finding.accepted] == ["purge"]

    accept_both = accept_first + format_accept_entry("forget.unexpected", "purge")
    assert compute_outcome(*builders, contract_lines=accept_both) == PASS_OUTCOME
    assert compute_outcome(builders[0], contract_lines=accept_first) == PASS_OUTCOME


def test_checker_blocks_second_function_in_same_boot_when_accept_names_first():
    builder = HistoryBuilder("long").start_boot().forget_node("note-3", by="tidy").forget_node("note-2", by="purge")
    contract_lines = format_accept_entry("forget.unexpected", "tidy")
    assert compute_outcome(builder.stop_boot(), contract_lines=contract_lines) == UNEXPECTED_DELETION


def test_checker_blocks_silent_loss_beside_accepted_deletion():
    builder = HistoryBuilder("long").start_boot().forget_node("note-3", by="tidy").drop_nodes("note-2").stop_boot()
    assert check_histories(builder, contract_lines=format_accept_entry("forget.unexpected", "tidy")).verdict == "block"


def test_checker_merges_baseline_loss_into_one_finding_that_accept_cannot_cover():
    builders = [delete_node(purpose, "tidy") for purpose in ("ordinary", "losses_only", "quoted", "long")]
    contract_lines = format_accept_entry("forget.unexpected")
    result = check_histories(*builders, contract_lines=contract_lines)
    assert result.verdict == "block"
    assert [len(finding.nodes) for finding in result.findings] == [1]
    assert compute_outcome(builders[-1], contract_lines=contract_lines) == PASS_OUTCOME
