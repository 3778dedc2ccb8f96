"""What the durability model requires from one boot to the next."""

import pytest

from support.history_builder import (
    DAY_SECONDS,
    JOURNAL_DIGESTS,
    NODES,
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    make_block_outcome,
    make_initial_state,
    make_node,
)
from verify.datamodel.events import NodeForgotten, NodesDropped

COUNTER_LABEL = "soul:boot_count"
STATE_WITH_COUNTER = make_initial_state([*NODES, make_node("count-0", label=COUNTER_LABEL)])


def replace_counter(builder, number):
    return builder.forget_node(f"count-{number - 1}").create_node(f"count-{number}", label=COUNTER_LABEL)


@pytest.mark.parametrize("replays_journal", [True, False])
@pytest.mark.parametrize("saved_data", [b"", make_initial_state(NODES[:2]).data], ids=["empty", "partial"])
def test_checker_requires_nodes_from_next_boot_and_not_from_store_file(saved_data, replays_journal):
    builder = HistoryBuilder().start_boot().save_store(saved_data).stop_boot(other_file_digests=JOURNAL_DIGESTS)
    builder.start_boot(loads=make_initial_state().data if replays_journal else None).stop_boot()
    result = check_histories(builder)
    lost_ids = {loss.id for finding in result.findings for loss in finding.nodes}
    assert result.verdict == ("pass" if replays_journal else "block")
    assert ("note-3" in lost_ids) != replays_journal


def test_checker_allows_one_saved_counter_replacement_per_boot():
    builder = HistoryBuilder(initial_state=STATE_WITH_COUNTER)
    for number in (1, 2, 3):
        replace_counter(builder.start_boot(), number).save_store().stop_boot()
    assert compute_outcome(builder) == PASS_OUTCOME


@pytest.mark.parametrize("boot_count", [2, 3])
def test_checker_allows_unsaved_counter_replacement_that_reuses_id(boot_count):
    builder = HistoryBuilder(initial_state=STATE_WITH_COUNTER)
    for _ in range(boot_count):
        replace_counter(builder.start_boot(), 1).stop_boot()
    assert compute_outcome(builder) == PASS_OUTCOME


def test_checker_blocks_two_counter_replacements_in_one_boot():
    builder = HistoryBuilder(initial_state=STATE_WITH_COUNTER).start_boot()
    replace_counter(builder, 1)
    replace_counter(builder, 2)
    assert compute_outcome(builder.stop_boot()) == make_block_outcome("forget.boot_count")


def test_checker_counts_deletion_once_when_store_file_lags_behind_journal():
    builder = replace_counter(HistoryBuilder(initial_state=STATE_WITH_COUNTER).start_boot(), 1)
    journal_data = builder.serialize_memory()
    builder.stop_boot(other_file_digests=JOURNAL_DIGESTS).start_boot(loads=journal_data)
    assert compute_outcome(replace_counter(builder, 2).save_store().stop_boot()) == PASS_OUTCOME


def test_checker_ignores_forget_of_unknown_id_during_concurrent_deletion():
    builder = HistoryBuilder().start_boot().forget_node("note-3")
    builder.record_event(NodeForgotten, "no-such-id", "{}", "{}", True).stop_boot()
    assert compute_outcome(builder, contract_lines='[[forget]]\nids = ["note-3"]') == PASS_OUTCOME


@pytest.mark.parametrize(("is_saved", "code"), [(False, "store.write_lost"), (True, "forget.unexpected")])
def test_checker_attributes_only_saved_node_to_pruning_builtin(is_saved, code):
    def write_node(builder):
        builder.create_node("new")
        if is_saved:
            builder.save_store()

    builder = HistoryBuilder(scenario_name="s").start_boot().send_request("POST /remember", write_node).restart()
    builder.drop_nodes("new").record_event(NodesDropped, "engram_prune_telemetry", 1).stop_boot()
    assert compute_outcome(builder) == make_block_outcome(code)


def test_checker_allows_deletion_mark_only_on_new_node():
    creator = HistoryBuilder().start_boot().create_node("new", tags=["deleted"]).save_store().stop_boot()
    assert compute_outcome(creator) == PASS_OUTCOME
    updater = HistoryBuilder().start_boot().update_node("note-1", tags=["deleted"]).save_store().stop_boot()
    assert check_histories(updater).verdict == "block"


@pytest.mark.parametrize(("year_count", "expected"), [(10, PASS_OUTCOME), (0, make_block_outcome("store.changed"))])
def test_checker_allows_decay_to_zero_only_after_years(year_count, expected):
    builder = HistoryBuilder("losses_only", make_initial_state([make_node("a")], []))
    builder.advance_clock(year_count * 365 * DAY_SECONDS).start_boot().update_node("a", salience=0)
    assert compute_outcome(builder.save_store().stop_boot()) == expected
