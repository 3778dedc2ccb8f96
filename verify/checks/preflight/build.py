"""Check that the soul builds, and that the executable that was booted is the one that was built."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from verify.base.text import format_list
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot
from verify.datamodel.result import BuildRecord, Check, Finding, Location, build_check

# These two limits keep a report readable when one error causes thousands more.
_MAX_OUTPUT_LENGTH = 20_000
_MAX_LOCATION_COUNT = 50
_SHORT_DIGEST_LENGTH = 12
_COMPILER_ERROR_PATTERN = re.compile(r"^(.+?):(\d+):(?:\d+:)? (?:fatal )?error: (.*)", re.MULTILINE)


def report_build_failure(output: str, undefined_names: Collection[str] = ()) -> Check:
    """Return the blocking check for a build that failed with the compiler's or linker's `output`."""
    errors = _COMPILER_ERROR_PATTERN.findall(output)
    if undefined_names and not errors:
        names = sorted(undefined_names)
        finding = Finding(
            FindingCode.BUILD_LINK,
            f"Nothing defines {format_list(names)}.",
            "Add the library that does to [build] libs.",
            names=tuple(names),
            output=output[:_MAX_OUTPUT_LENGTH],
        )
    else:
        finding = Finding(
            FindingCode.BUILD_COMPILE,
            "{}:{}: {}".format(*errors[0]) if errors else "The soul does not build.",
            "Fix the source, or the flags in [build] cflags.",
            locations=tuple(Location(file, int(line)) for file, line, _ in errors[:_MAX_LOCATION_COUNT]),
            output=output[:_MAX_OUTPUT_LENGTH],
        )
    return build_check("build", "it builds", [], [finding])


def check_build(record: BuildRecord, boots: Sequence[Boot] = ()) -> Check:
    """Return the check that each release boot in `boots` ran the executable that `record` describes."""
    provenance = f"{record.units_compiled} compiled in this run"
    coverage = [Coverage.create_complete("build", "every unit", record.units, provenance)]
    claim = f"{record.kind} build {record.sha256[:_SHORT_DIGEST_LENGTH]}"
    release_boots = [
        boot for boot in boots if boot.start.program == "release" and boot.is_ready and not boot.has_exited_early
    ]
    if release_boots:
        query = "SHA-256 of the running executable"
        coverage.append(Coverage.create_complete("release boots", query, len(release_boots), "/proc"))
        claim += ", confirmed in the running process"
    return build_check("build", claim, coverage, _find_digest_mismatches(record.sha256, release_boots))


def _find_digest_mismatches(expected_sha256: str, boots: Sequence[Boot]) -> list[Finding]:
    """Return one finding for each digest, other than `expected_sha256`, that `boots` ran."""
    boot_names_by_digest: dict[str | None, list[str]] = defaultdict(list)
    for boot in boots:
        if boot.running_sha256 != expected_sha256:
            boot_names_by_digest[boot.running_sha256].append(boot.name)
    return [
        Finding(
            FindingCode.BUILD_OTHER_BYTES,
            f"The running executable's SHA-256 is {actual_sha256 or 'unreadable'}; expected {expected_sha256}.",
            "The soul must serve from its own executable, and the gate must be able to read /proc/PID/exe.",
            outcome="block" if actual_sha256 else "inconclusive",
            boots=tuple(dict.fromkeys(boot_names)),
        )
        for actual_sha256, boot_names in boot_names_by_digest.items()
    ]
