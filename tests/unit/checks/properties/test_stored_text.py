"""The text that a step declares with `stores`."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, compute_outcome, make_block_outcome
from verify.contract.model import Step


@pytest.mark.parametrize(
    ("content", "body", "expected"),
    [
        ("A whole text.", {}, PASS_OUTCOME),
        ("A whole", {}, make_block_outcome("store.text_lost")),
        ("A whole", {"status": "rejected"}, PASS_OUTCOME),
    ],
)
def test_checker_requires_acknowledged_text_to_be_stored_in_full(content, body, expected):
    step = Step("POST /notes", explore=True, stores=("A whole text.",))
    builder = HistoryBuilder("explored").start_boot()
    builder.send_request(step, lambda builder: builder.create_node("new", content=content), body=body)
    assert compute_outcome(builder.save_store().restart().stop_boot()) == expected
