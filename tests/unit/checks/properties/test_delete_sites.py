"""The report of the static audit of delete calls."""

import pytest

from support.history_builder import PASS_OUTCOME, check_histories, compute_outcome, make_block_outcome
from verify.datamodel.source import Audit


@pytest.mark.parametrize(
    ("audit", "is_incomplete"),
    [
        (Audit((), {"engram_forget": 1}, 9), False),
        (Audit((), {}, 9), True),
        (Audit((), {"engram_forget": 1}, 9, (("tidy", "a delete is used as a pointer"),)), True),
    ],
)
def test_check_audit_reports_incomplete_analysis_as_hazard(audit, is_incomplete):
    subject = {"audit": audit, "imported_symbols": frozenset({"engram_forget"})}
    expected = make_block_outcome("audit.blind") if is_incomplete else PASS_OUTCOME
    assert compute_outcome(subject=subject, is_strict=True) == expected
    (check,) = (check for check in check_histories(subject=subject).checks if check.id == "audit")
    assert check.outcome == "pass"
    assert ("within 8 of 9" in check.summary) == is_incomplete
