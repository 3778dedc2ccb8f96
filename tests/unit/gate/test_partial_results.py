"""The checks of a run that an error stopped."""

from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding, build_check, compute_verdict
from verify.gate.partial_results import add_error_checks, restrict_to_observed_findings

COVERAGE = [Coverage.create_complete("boots", "all", 1, "a test")]
LOSS = Finding(FindingCode.FORGET_UNEXPECTED, "A node was deleted.", "")
UNEXERCISED = Finding(FindingCode.AUDIT_UNEXERCISED, "No boot ran a delete site.", "", hazard=True)
ERROR = Finding(FindingCode.WITNESS_INTERNAL_ERROR, "The gate failed.", "", outcome="inconclusive")


def test_restriction_drops_finding_that_a_missing_trial_could_refute():
    check = build_check("hazards", "none", COVERAGE, [UNEXERCISED], strict=True)
    restricted = restrict_to_observed_findings(check, strict=True)
    assert check.outcome == "block"
    assert (restricted.outcome, restricted.findings) == ("skipped", ())


def test_restriction_keeps_observed_loss():
    restricted = restrict_to_observed_findings(build_check("forgets", "none", COVERAGE, [LOSS]), strict=False)
    assert (restricted.outcome, restricted.findings) == ("block", (LOSS,))


def test_restriction_never_passes():
    assert restrict_to_observed_findings(build_check("boot", "clean", COVERAGE, []), strict=False).outcome == "skipped"


def test_error_check_does_not_replace_blocking_check_with_same_id():
    checks = add_error_checks(
        [build_check("boot", "", COVERAGE, [LOSS])], [build_check("boot", "", [], [ERROR])], False
    )
    assert compute_verdict(checks) == "block"
    assert [check.findings for check in checks] == [(LOSS, ERROR)]
