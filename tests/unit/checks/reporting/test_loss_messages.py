"""The messages of loss findings."""

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    make_initial_state,
    make_node,
)


def test_loss_message_names_field_with_expected_and_actual_values():
    builder = HistoryBuilder(initial_state=make_initial_state([make_node("a", layer_id=0)], [])).start_boot()
    builder.update_node("a", layer_id=1).save_store().stop_boot()
    (finding,) = check_histories(builder).findings
    assert "layer_id changed (expected 0, got 1)" in finding.message
    assert compute_outcome(builder, contract_lines='store.volatile = ["layer*"]') == PASS_OUTCOME
