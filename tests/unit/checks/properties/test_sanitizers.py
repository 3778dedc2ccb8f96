"""Boots of the sanitized build."""

import pytest

from support.history_builder import HistoryBuilder, check_histories, get_outcome, make_inconclusive_outcome


@pytest.mark.parametrize(
    ("sanitizer_lines", "cause"),
    [
        (["AddressSanitizer:DEADLYSIGNAL"] * 30, "DEADLYSIGNAL"),
        (["==1==ERROR: AddressSanitizer failed to allocate 0xdfff0001000 bytes"], "could not set up its memory"),
        (["==1==ERROR: AddressSanitizer: SEGV on unknown address 0x5"], "could not set up its memory"),
    ],
)
def test_checker_is_inconclusive_when_sanitizer_does_not_start(sanitizer_lines, cause):
    builder = HistoryBuilder("sanitized").start_boot(program="sanitized")
    result = check_histories(builder.fail_boot(missing_witness="tap", sanitizer_lines=sanitizer_lines))
    assert get_outcome(result) == make_inconclusive_outcome("build.no_sanitizers")
    assert cause in result.findings[0].message
    assert "vm.mmap_rnd_bits" in result.findings[0].remedy
