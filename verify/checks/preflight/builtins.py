"""Check that the runtime defines each builtin that the soul calls or the contract lists, with matching parameters."""

from collections.abc import Collection, Sequence
lazy from difflib import get_close_matches

from verify.base.text import format_count, format_list
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, build_check
from verify.datamodel.source import BuiltinUsage, SignatureMismatch

_MIN_NAME_SIMILARITY = 0.7  # above difflib's default, since most builtins share a prefix


def check_builtins(
    required_names: Collection[str],
    defined_names: Collection[str],
    missing_usages: Sequence[BuiltinUsage],
    mismatches: Sequence[SignatureMismatch],
    static_names: Collection[str] = (),
) -> Check:
    builtin_count = len({*required_names, *(usage.name for usage in missing_usages)})
    coverage = Coverage.create_complete(
        "builtins",
        "those that the soul calls or the contract lists",
        builtin_count,
        "the preprocessed soul and runtime",
    )
    findings = [_build_missing_finding(usage, defined_names, usage.name in static_names) for usage in missing_usages]
    findings.extend(map(_build_mismatch_finding, mismatches))
    claim = f"all {format_count(builtin_count, 'builtin')} needed are defined"
    return build_check("builtins", claim, [coverage], findings)


def _build_missing_finding(usage: BuiltinUsage, defined_names: Collection[str], is_static: bool) -> Finding:
    if is_static:
        problem = "keeps static"
        similar_names = []
    else:
        problem = "does not define"
        similar_names = get_close_matches(usage.name, defined_names, n=1, cutoff=_MIN_NAME_SIMILARITY)
    origin = f"called by {format_list(usage.callers)}" if usage.callers else "which the contract or the soul requires"
    message = f"The runtime {problem} {usage.name}, {origin}."
    if similar_names:
        message += f" Its nearest name is {similar_names[0]}."
    return Finding(
        FindingCode.BUILTIN_MISSING,
        message,
        "Vendor a runtime that has it (`verify-soul-contract vendor`); this one may be stale.",
        functions=usage.callers,
        locations=usage.locations,
        names=(usage.name, *similar_names),
    )


def _build_mismatch_finding(mismatch: SignatureMismatch) -> Finding:
    usage = mismatch.usage
    return Finding(
        FindingCode.BUILTIN_ARGUMENTS,
        f"{usage.name}: {mismatch.description}. Called by {format_list(usage.callers)}.",
        "Regenerate the soul against this runtime, or vendor the runtime that it was built for.",
        functions=usage.callers,
        locations=usage.locations,
        names=(usage.name,),
    )
