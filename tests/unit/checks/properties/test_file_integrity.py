"""The files of a home directory other than the store."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, compute_outcome, make_block_outcome

CONTACT_PATH = "{home}/contact.json"


@pytest.mark.parametrize(
    ("data", "expected"), [(b'{"name": "B"}', PASS_OUTCOME), (b"", make_block_outcome("store.file_torn"))]
)
def test_checker_blocks_mutable_file_that_kill_left_truncated(data, expected):
    fixtures = {CONTACT_PATH: b'{"name": "A"}'}
    builder = HistoryBuilder("kill", fixtures=fixtures).start_boot().write_fixture(CONTACT_PATH, data)
    builder.stop_boot(injected_fault_names="kill").start_boot().stop_boot()
    contract_lines = '[boot]\nmay_change = ["*"]\nfiles = { "{home}/contact.json" = "contact.json" }'
    assert compute_outcome(builder, contract_lines=contract_lines, subject={"fixtures": fixtures}) == expected
