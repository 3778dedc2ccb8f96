"""The one table from a trial's purpose and a kind of violation to its effect on the verdict.

Every purpose has an entry for every kind, so a new purpose or kind cannot be ignored by accident.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.checks.violations import LOSS_KINDS, ViolationKind
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding
from verify.datamodel.trial_kinds import TrialPurpose

Severity = Literal["block", "hazard", "inconclusive", "correct"]


class PolicyEntry(Struct, frozen=True):
    severity: Severity
    check_id: str  # the check under which it is reported
    code: str | None = None  # replaces the finding's own
    message_prefix: str = ""  # names the trigger
    remedy: str | None = None

    def apply_to_finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            code=self.code or finding.code,
            message=f"{self.message_prefix}: {finding.message}" if self.message_prefix else finding.message,
            remedy=self.remedy or finding.remedy,
            hazard=self.severity == "hazard",
            outcome="inconclusive" if self.severity == "inconclusive" else "block",
        )


PolicyRow = dict[ViolationKind, PolicyEntry]
_CORRECT = PolicyEntry("correct", "")
_ATOMIC_SAVE_REMEDY = "Save to a temporary file with a name of its own, then rename it over the store."
_CHECK_CALLS_REMEDY = (
    "Check each file call. If a save fails, keep the old file; if a store is there and does not load, do not start."
)
_LOCK_REMEDY = "Take an exclusive lock beside the store at boot, and exit if another instance holds it."
_EXACT_MATCH_REMEDY = "Search also returns any memory that mentions the key. Delete a hit only if its label is the key."
_MOCK_SERVICE_REMEDY = (
    "Take the address out of `offline`, and give it a mock: [services.embedder], [services.engram] or a stub."
)
_SANITIZER_REMEDY = (
    "AddressSanitizer of gcc 12 cannot start where vm.mmap_rnd_bits is 32 and the `personality` call is denied, as "
    "in Docker, nor under a low `ulimit -v`. Use the container image or a newer compiler, or set vm.mmap_rnd_bits = 28."
)
_GATE_LIMIT_ENTRIES: PolicyRow = {
    "machine": PolicyEntry("inconclusive", "boot"),
    "window": PolicyEntry("inconclusive", "boot"),
    "blind": PolicyEntry("inconclusive", "witnesses"),
    "unanswered": PolicyEntry("inconclusive", "services"),
}
_BASELINE_ROW: PolicyRow = {
    **_GATE_LIMIT_ENTRIES,
    **dict.fromkeys(("refusal", "crash", "memory_error"), PolicyEntry("block", "boot")),
    "reply": PolicyEntry("block", "routes"),
    "step": PolicyEntry("block", "scenarios"),
    "weakness": PolicyEntry("hazard", "hazards"),
    **dict.fromkeys(LOSS_KINDS, PolicyEntry("block", "forgets")),
}


def _build_trigger_row(
    severity: Severity, check_id: str, message_prefix: str, code: str | None = None, remedy: str | None = None
) -> PolicyRow:
    """Return the row for a trial with a trigger, whose replies may differ. `code` and `remedy` apply to losses."""
    return {
        **_GATE_LIMIT_ENTRIES,
        **dict.fromkeys(
            ("refusal", "crash", "memory_error"), PolicyEntry(severity, check_id, message_prefix=message_prefix)
        ),
        **dict.fromkeys(("reply", "step"), _CORRECT),
        "weakness": PolicyEntry("hazard", check_id),
        **dict.fromkeys(LOSS_KINDS, PolicyEntry(severity, check_id, code, message_prefix, remedy)),
    }


def _build_fault_row(
    message_prefix: str, code: str | None = None, remedy: str | None = _ATOMIC_SAVE_REMEDY
) -> PolicyRow:
    """Return the row for an injected fault. A soul may refuse to start under it; "unbootable" covers the next boot."""
    torn_save = PolicyEntry("block", "deep", code, message_prefix, remedy)
    return _build_trigger_row("block", "deep", message_prefix) | {
        "refusal": _CORRECT,
        "vanished": torn_save,
        "unreadable": torn_save,
    }


_UPGRADE_PREFIX = "On the home that the previous release left"
_ROLLBACK_PREFIX = "After a rollback to the previous release"
_FORMAT_CHANGE_REMEDY = (
    "Keep writing the store so that the previous release loads it whole, and change the format only after a release "
    "that reads both. Or mark the store so that the previous release refuses it."
)
_ROLLBACK_REFUSED = PolicyEntry(
    "hazard",
    "rollback",
    FindingCode.RELEASE_ROLLBACK_REFUSED,
    "The previous release does not serve the home that this build leaves",
    "Ship a release that reads both formats first. Or back every store up before upgrading, and [[accept]] this.",
)
_LARGE_STORE_PREFIX = "On a large store"
POLICY: dict[TrialPurpose, PolicyRow] = {
    "ordinary": _BASELINE_ROW,
    "losses_only": _BASELINE_ROW | dict.fromkeys(("reply", "step"), _CORRECT),
    "long": _build_trigger_row("block", "deep", "Within 25 hours"),
    "edge_case_text": _build_trigger_row("block", "deep", "With a text of over 1 MB, and texts written as escapes"),
    "large": _build_trigger_row("block", "deep", _LARGE_STORE_PREFIX, FindingCode.STORE_LARGE)
    | {"reply": PolicyEntry("block", "deep", message_prefix=_LARGE_STORE_PREFIX), "refusal": _CORRECT},
    "sanitized": _build_trigger_row("block", "deep", "")
    | dict.fromkeys(
        ("refusal", "crash"),
        PolicyEntry(
            "inconclusive",
            "deep",
            FindingCode.BUILD_NO_SANITIZERS,
            "Nothing was checked under the sanitizers",
            _SANITIZER_REMEDY,
        ),
    ),
    "explored": _build_trigger_row("block", "deep", ""),
    "trace_run": _build_trigger_row("block", "deep", ""),
    "generations": _build_trigger_row("block", "deep", "Over many boots in one home"),
    "calendar": _build_trigger_row("block", "deep", "As the calendar runs on"),
    "clock_back": _build_trigger_row("block", "deep", "After the clock stepped back") | {"refusal": _CORRECT},
    "kill": _build_fault_row("After a SIGKILL", FindingCode.STORE_TORN_SAVE),
    "disk": _build_fault_row("With a failing disk", FindingCode.STORE_DISK_FAULT, _CHECK_CALLS_REMEDY),
    "outage": _build_fault_row("With a failing service", remedy=None),
    "second_instance": _build_fault_row(
        "After a second start in the middle of a save", FindingCode.STORE_SECOND_INSTANCE
    )
    | {
        "write_lost": PolicyEntry(
            "hazard", "deep", FindingCode.STORE_LOST_CONCURRENT_WRITE, "With two instances on one store", _LOCK_REMEDY
        )
    },
    "damaged": _build_trigger_row("block", "deep", "On a store that was cut in half")
    | dict.fromkeys(("refusal", "crash", "window"), _CORRECT),
    "upgrade": _build_trigger_row("block", "upgrade", _UPGRADE_PREFIX),
    "rollback": _build_trigger_row(
        "block", "rollback", _ROLLBACK_PREFIX, FindingCode.RELEASE_ROLLBACK_LOSS, _FORMAT_CHANGE_REMEDY
    )
    | dict.fromkeys(("refusal", "crash", "reply"), _ROLLBACK_REFUSED),
    "offline": _build_trigger_row(
        "inconclusive",
        "services",
        "With its offline addresses answered",
        FindingCode.SERVICE_OFFLINE_HIDES_LOSS,
        _MOCK_SERVICE_REMEDY,
    )
    # What the gate answers there is a guess, which the soul need not understand.
    | dict.fromkeys(("refusal", "crash", "window", "unanswered"), _CORRECT),
    "quoted": _build_trigger_row(
        "hazard", "hazards", "Once a memory merely quotes a key", FindingCode.FORGET_QUOTED_KEY, _EXACT_MATCH_REMEDY
    ),
    "nul": _build_trigger_row("hazard", "deep", "With a text that holds NUL", FindingCode.STORE_NUL),
}
