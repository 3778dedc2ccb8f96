"""A previous release that does not load the store that this build left."""

import signal

import pytest

from support.history_builder import (
    NODES,
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_previous_release,
)
from verify.store.snapshot import compute_fast_digest


def drop_all_nodes(builder):
    return builder.drop_nodes(*(node["id"] for node in NODES))


def move_store_aside(builder):
    backup_digests = {compute_fast_digest([builder.file])}
    drop_all_nodes(builder).stop_boot(other_file_digests=backup_digests, disk_dump=builder.boots[0].disk_dump)


@pytest.mark.parametrize(
    "action",
    [HistoryBuilder.fail_boot, lambda builder: builder.fail_boot(exit_status=-signal.SIGABRT), move_store_aside],
    ids=["exit", "abort", "move_aside"],
)
def test_rollback_refusal_is_hazard_when_store_stays_intact(action):
    previous = make_previous_release(rollback=action)
    assert compute_outcome(previous=previous) == PASS_OUTCOME
    assert compute_outcome(previous=previous, is_strict=True) == make_block_outcome("release.rollback_refused")


@pytest.mark.parametrize(
    "action",
    [
        drop_all_nodes,
        lambda builder: drop_all_nodes(builder).stop_boot(),
        lambda builder: drop_all_nodes(builder).save_store().fail_boot(),
    ],
    ids=["overwrite", "overwrite_at_next_save", "overwrite_and_exit"],
)
def test_rollback_refusal_blocks_when_store_is_overwritten(action):
    assert compute_outcome(previous=make_previous_release(rollback=action)) == make_block_outcome(
        "release.rollback_loss"
    )
