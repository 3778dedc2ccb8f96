"""Each transition of the durability model's state table."""

import pytest

from verify.checks.durability.observed_losses import LossKey
from verify.checks.durability.record_states import RecordState, RecordTable
from verify.contract.model import Route
from verify.store.compare import Change, FieldChange
from verify.store.snapshot import Store

NODE = LossKey("deleted", "a")
CONTENT = LossKey("changed", "a", field="content")
REQUEST = Route("POST /notes")


@pytest.fixture
def table():
    return RecordTable()


def test_record_table_treats_an_unknown_record_as_indeterminate(table):
    assert table.get_record(NODE).state is RecordState.INDETERMINATE
    assert not table.has_acknowledged_writes


def test_acknowledge_write_makes_the_record_required(table):
    numeric_change = FieldChange("salience", "moved", 0.1, 0.9)
    table.acknowledge_write(CONTENT, REQUEST, [numeric_change])
    record = table.get_record(CONTENT)
    assert (record.state, record.request, record.numeric_changes) == (RecordState.REQUIRED, REQUEST, (numeric_change,))
    assert table.has_acknowledged_writes and not table.is_required_by_request(NODE)


@pytest.mark.parametrize("key", [CONTENT, LossKey("edge", "a", "b"), LossKey("edge", "b", "a")])
def test_get_record_requires_the_fields_and_edges_of_an_acknowledged_node(table, key):
    table.acknowledge_write(NODE, REQUEST)
    assert (table.get_record(key).state, table.get_record(key).request) == (RecordState.REQUIRED, REQUEST)
    assert table.get_record(LossKey("edge", "b", "c")).request is None


def test_acknowledge_removal_releases_the_record_and_keeps_the_removal(table):
    removal = Change("deleted", {"id": "a"})
    table.acknowledge_removal(NODE, REQUEST, removal)
    assert (table.get_record(NODE).state, table.get_record(NODE).removal) == (RecordState.RELEASED, removal)
    assert table.has_acknowledged_writes


def test_mark_indeterminate_accepts_each_value_since_the_acknowledgement(table):
    stores = (Store([{"id": "a", "content": "first"}]), Store([{"id": "a", "content": "second"}]))
    table.acknowledge_write(CONTENT, REQUEST)
    for store in stores:
        table.mark_indeterminate(CONTENT, store)
    record = table.get_record(CONTENT)
    assert (record.state, record.acceptable_stores) == (RecordState.INDETERMINATE, stores)

    table.acknowledge_write(CONTENT, REQUEST)
    assert table.get_record(CONTENT).acceptable_stores == ()


def test_mark_indeterminate_stores_nothing_for_an_unacknowledged_record(table):
    table.mark_indeterminate(CONTENT, Store())
    assert table.get_record(CONTENT).acceptable_stores == ()


@pytest.mark.parametrize(("is_allowed", "expected_state"), [(True, RecordState.RELEASED), (False, RecordState.LOST)])
def test_count_loss_releases_or_loses_the_record(table, is_allowed, expected_state):
    table.acknowledge_write(NODE, REQUEST)
    table.count_loss(NODE, is_allowed, ["disk"])
    table.count_loss(NODE, is_allowed, ["memory"])
    assert (table.get_record(NODE).state, table.get_record(NODE).stale_views) == (expected_state, {"disk", "memory"})


def test_count_loss_keeps_the_acknowledged_new_value_of_a_field_required(table):
    table.acknowledge_write(CONTENT, REQUEST)
    table.count_loss(CONTENT, True, ["disk"])
    assert table.get_record(CONTENT).state is RecordState.REQUIRED


def test_acknowledge_write_makes_a_lost_record_required_again(table):
    table.count_loss(NODE, False, ["memory"])
    table.acknowledge_write(NODE, REQUEST)
    assert table.is_required_by_request(NODE) and not table.get_record(NODE).stale_views


@pytest.mark.parametrize("is_still_on_disk", [True, False])
@pytest.mark.parametrize(("is_allowed", "expected_state"), [(True, RecordState.RELEASED), (False, RecordState.LOST)])
def test_reset_after_clean_load_keeps_only_losses_that_the_file_hides(
    table, is_still_on_disk, is_allowed, expected_state
):
    other_node = LossKey("deleted", "b")
    table.acknowledge_write(other_node, REQUEST)
    table.count_loss(NODE, is_allowed, ["disk", "memory"])
    table.reset_after_clean_load(lambda key: is_still_on_disk)
    assert table.get_record(NODE).state is (expected_state if is_still_on_disk else RecordState.INDETERMINATE)
    assert bool(table.get_record(NODE).stale_views) == is_still_on_disk
    assert table.get_record(other_node).request is None and not table.has_acknowledged_writes
