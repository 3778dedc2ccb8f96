"""The checks of the runtime without the soul's code."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    compute_outcome,
    dump_memory,
    make_inconclusive_outcome,
    make_initial_state,
)
from verify.datamodel.history import StoreDump
from verify.datamodel.runtime_conformance import SeedResult

NO_CANARIES = make_inconclusive_outcome("witness.no_canaries")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"saved_dump": dump_memory(make_initial_state().data)}, PASS_OUTCOME),
        ({"error": "engram_save wrote nothing"}, NO_CANARIES),
        ({"saved_dump": StoreDump(None, "digest", "it is not JSON")}, NO_CANARIES),
    ],
)
def test_checker_is_inconclusive_when_canaries_cannot_be_seeded(fields, expected):
    assert compute_outcome(seed_results=[SeedResult(make_initial_state(), "ordinary", 0, **fields)]) == expected
