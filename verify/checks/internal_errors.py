"""Report a failure of the gate itself. It is never evidence against the soul, and never allows a pass."""

from collections.abc import Sequence

from verify.base.errors import format_error_origin
from verify.checks.deduplication import deduplicate_findings
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, build_check

_REMEDY = "Run again with VERIFY_SOUL_DEBUG=1, and report the traceback."


def build_internal_error_check(errors: Sequence[Exception]) -> Check:
    """Name only the type and the location of each error, since its text may quote a memory."""
    messages = [f"The gate failed: {format_error_origin(error)}." for error in errors]
    findings = [Finding(FindingCode.WITNESS_INTERNAL_ERROR, text, _REMEDY, outcome="inconclusive") for text in messages]
    return build_check("gate", "", [], deduplicate_findings(findings))
