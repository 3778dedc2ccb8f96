"""The comparison of the running process with the build."""

import pytest

from support.history_builder import (
    BUILD_SHA256,
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
)


@pytest.mark.parametrize(
    ("running_sha256", "expected"),
    [
        (BUILD_SHA256, PASS_OUTCOME),
        ("c" * 64, make_block_outcome("build.other_bytes")),
        (None, make_inconclusive_outcome("build.other_bytes")),
    ],
)
def test_check_build_requires_running_process_to_match_build(running_sha256, expected):
    builder = HistoryBuilder().start_boot(program="release").stop_boot(running_sha256=running_sha256)
    assert compute_outcome(builder) == expected
