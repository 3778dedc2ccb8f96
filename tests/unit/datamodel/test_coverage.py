"""A claim that nothing was found requires known coverage."""

import pytest

from verify.datamodel.coverage import AbsenceClaim, Coverage
from verify.datamodel.result import Check, build_check

UNKNOWN_COVERAGE = Coverage.create_unknown("log", "all", "unreadable")
TRUNCATED_COVERAGE = Coverage("log", "all", 9, 5, True, "read")


@pytest.mark.parametrize(
    "construct",
    [
        lambda: AbsenceClaim("none", ()),
        lambda: AbsenceClaim("none", (TRUNCATED_COVERAGE, UNKNOWN_COVERAGE)),
        lambda: Check("forgets", "pass", "none"),
        lambda: Check("forgets", "pass", "none", (UNKNOWN_COVERAGE,)),
        lambda: Coverage("log", "all", 9, 5, False, "read"),
        lambda: Coverage.create_complete("log", "all", 0, ""),
    ],
)
def test_coverage_validation_rejects_unsupported_claim(construct):
    with pytest.raises(ValueError, match="coverage"):
        construct()


def test_build_check_is_inconclusive_with_unknown_coverage():
    assert build_check("forgets", "none", [TRUNCATED_COVERAGE, UNKNOWN_COVERAGE], []).outcome == "inconclusive"


def test_build_check_states_truncated_coverage_in_summary():
    assert build_check("forgets", "none", [TRUNCATED_COVERAGE], []).summary == "none, within 5 of 9 in log"
