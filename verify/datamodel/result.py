"""What a gate run concludes. This is also the JSON report, field for field."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from verify.base.files import compute_sha256
from verify.base.text import escape_surrogates
from verify.datamodel.coverage import AbsenceClaim, Coverage
from verify.datamodel.finding_codes import FindingCode

Verdict = Literal["pass", "block", "inconclusive"]
Witness = Literal["log", "tap", "memory", "disk", "engram"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "block": 1, "inconclusive": 3}
ADDED_FIELD_META = Meta(
    description="Absent from reports of release 0.1.0"
)  # marks each field that format 1 gained later


class Location(Struct, frozen=True):
    file: str  # relative to the contract
    line: int | None = None
    note: Annotated[str, ADDED_FIELD_META] = ""  # what happens there


class Search(Struct, frozen=True):
    """The search whose hits were deleted."""

    builtin: str
    query: str
    hits: int
    functions: tuple[str, ...]  # innermost first


class Loss(Struct, frozen=True):
    """One node that was deleted or damaged, or one edge that went while both its ends stayed."""

    id: str
    kind: Literal["deleted", "changed", "edge"]
    label: str | None  # None: no witness could tell
    node_type: str | None
    witnesses: tuple[Witness, ...]
    stack: tuple[str, ...] = ()  # the soul's functions, innermost first
    detail: str = ""  # such as the fields that changed
    canary: bool = False
    content: str | None = None  # only with --show-content

    @property
    def identity(self) -> tuple[str, str, str]:
        """The same for one loss in whichever boot it is seen."""
        return self.id, self.kind, self.detail if self.kind == "edge" else ""


class Finding(Struct, frozen=True):
    code: str
    message: str
    remedy: str  # may have several lines, such as those to add to the contract
    hazard: bool = False
    outcome: Literal["block", "inconclusive"] = "block"  # what it does to the verdict when it decides
    accepted: str | None = None  # the reason and expiry of the [[accept]] that covers it
    boots: tuple[str, ...] = ()
    nodes: tuple[Loss, ...] = ()
    functions: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()
    names: tuple[str, ...] = ()  # builtins, routes, addresses, fields
    output: str = ""  # what the compiler or the soul printed: untrusted text
    nodes_elsewhere: Annotated[int, ADDED_FIELD_META] = 0  # how many more it holds, which other findings list
    search: Annotated[Search | None, ADDED_FIELD_META] = None

    @property
    def node_count(self) -> int:
        return len(self.nodes) + self.nodes_elsewhere

    def is_decisive(self, strict: bool) -> bool:
        return self.accepted is None and (strict or not self.hazard)


class Check(Struct, frozen=True):
    id: str
    outcome: Literal["pass", "block", "inconclusive", "skipped"]
    summary: str
    coverage: tuple[Coverage, ...] = ()
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        if self.outcome == "pass":
            AbsenceClaim(self.summary, tuple(coverage for coverage in self.coverage if coverage.is_known))


class Deletion(Struct, frozen=True):
    loss: Loss
    allowed_by: str | None  # the rule, in the contract's words


class BootRecord(Struct, frozen=True):
    name: str
    program: Literal["observed", "release", "sanitized", "previous"]
    eg_diag: bool
    ending: str
    seconds: float
    window_seconds: float  # of the soul's own clock
    nodes_before: int | None
    nodes_after: int | None
    witnesses: tuple[Witness, ...]  # those that watched this boot
    deletions: tuple[Deletion, ...] = ()
    diagnostics: tuple[str, ...] = ()  # EG_DIAG census and leg lines: untrusted text
    connections: tuple[str, ...] = ()
    output: str = ""  # only with --show-content
    allowed_omitted: Annotated[int, ADDED_FIELD_META] = 0  # how many more deletions a rule allowed
    deletions_elsewhere: Annotated[int, ADDED_FIELD_META] = (
        0  # how many more no rule allowed, which a finding or a boot lists
    )


class SiteRecord(Struct, frozen=True):
    """A place that deletes what a search returned."""

    function: str
    location: Location
    search: str
    key: str | None
    limit: int | None
    sink: str
    guarded: bool
    exercised: bool | None  # None: nothing was booted


class RouteRecord(Struct, frozen=True):
    """A route that exploration found."""

    route: str  # with {} for each variable part of its path
    requests: int
    succeeded: bool  # not every request was refused
    limit: str = ""  # why it was left out, or not tried in full


class CallRecord(Struct, frozen=True):
    """A call of a builtin that deletes or overwrites."""

    function: str
    builtin: str
    location: Location
    exercised: bool


class Inputs(Struct, frozen=True):
    """What was checked. Digests are SHA-256; None where there is no such file or the run did not get that far."""

    contract: str
    contract_sha256: str
    source: str
    runtime_version: str
    source_sha256: str | None = None
    lock_sha256: str | None = None
    snapshot_sha256: str | None = None
    runtime_files: dict[str, str] = {}


class BuildRecord(Struct, frozen=True):
    kind: Literal["whole", "split", "smoke"]  # only a whole build can leave the gate
    reason: str  # why this kind
    sha256: str  # of the executable that was booted
    compiler: str
    linker: str
    flags: tuple[str, ...]
    libraries: tuple[str, ...]  # the shared libraries that the executable needs
    glibc: str | None  # the lowest version that it runs on
    units: int
    units_compiled: int  # the rest came from the cache


class SandboxRecord(Struct, frozen=True):
    name: str
    not_confined: tuple[str, ...] = ()


class Compared(Struct, frozen=True):
    """One thing in the previous release and in this build. None: that one lacks it, or never ran it."""

    kind: Literal["search", "deletions", "field", "builtin", "call"]
    name: str
    before: int | str | None
    now: int | str | None

    @property
    def has_changed(self) -> bool:
        return self.before != self.now


class PreviousRelease(Struct, frozen=True):
    name: str
    commit: str
    sha256: str | None = None  # of the executable that it was built into; None if it could not be
    compared: tuple[Compared, ...] = ()  # every audited search that ran, and whatever else differs
    own_faults: tuple[str, ...] = ()  # what it does with no part of this build's, and which so decides nothing


class StoreRecord(Struct, frozen=True):
    """One of several snapshots."""

    file: str
    sha256: str
    nodes: int
    findings: tuple[str, ...]  # the codes of those that it showed and that decide the verdict


class SuppressionCount(Struct, frozen=True):
    """How many observed differences were not reported for one reason."""

    reason: str
    count: int


class Result(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    verdict: Verdict
    tool_version: str
    started: str  # RFC 3339
    seconds: float
    smoke: bool = False  # a smoke verdict is not for release
    deep: bool = False
    strict: bool = False
    base: str | None = None
    loosened: tuple[str, ...] = ()  # what the change relaxed since `base`
    inputs: Inputs
    build: BuildRecord | None = None
    sandbox: SandboxRecord | None = None
    checks: tuple[Check, ...]
    scope: tuple[str, ...] = ()  # what the verdict covers, and what it leaves open
    sites: tuple[SiteRecord, ...] = ()
    boots: tuple[BootRecord, ...] = ()
    artifact: str | None = None
    kept: str | None = None  # the directory with the stores and logs of failed boots
    previous: Annotated[PreviousRelease | None, ADDED_FIELD_META] = None
    stores: Annotated[tuple[StoreRecord, ...], ADDED_FIELD_META] = ()
    routes: Annotated[tuple[RouteRecord, ...], ADDED_FIELD_META] = ()
    calls: Annotated[tuple[CallRecord, ...], ADDED_FIELD_META] = ()
    suppressions: Annotated[tuple[SuppressionCount, ...], ADDED_FIELD_META] = ()
    seal: str = ""  # SHA-256 of this report with an empty seal: it shows integrity, not correctness

    def __post_init__(self) -> None:
        if self.verdict != compute_verdict(self.checks):
            raise ValueError("the verdict must follow from the checks")

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def findings(self) -> list[Finding]:
        """All of them, the worst first."""
        found = [finding for check in self.checks for finding in check.findings]
        found.sort(key=lambda f: (all(loss.canary for loss in f.nodes), -f.node_count))
        return sorted(found, key=lambda f: (not f.is_decisive(self.strict), f.outcome != "block", f.hazard))

    def attach_seal(self) -> Result:
        unsealed = msgspec.structs.replace(self, seal="")
        try:
            encoded = msgspec.json.encode(unsealed)
        except UnicodeEncodeError:  # an id, a label or a path held bytes that are not UTF-8
            return msgspec.convert(_spelled_out(msgspec.to_builtins(unsealed)), Result).attach_seal()
        return msgspec.structs.replace(self, seal=compute_sha256(encoded))


def _spelled_out(value: object) -> object:
    if isinstance(value, dict):
        return {_spelled_out(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return escape_surrogates(value) if isinstance(value, str) else value


def build_check(
    check_id: str, claim: str, coverage: Iterable[Coverage], findings: Iterable[Finding], strict: bool = False
) -> Check:
    """A check's outcome. `claim` is what it says when it passes, which needs all of its coverage to be known."""
    seen, found = tuple(coverage), tuple(findings)
    deciding = [finding for finding in found if finding.is_decisive(strict)]
    if deciding:
        worst = next((finding for finding in deciding if finding.outcome == "block"), deciding[0])
        return Check(check_id, worst.outcome, ", ".join(dict.fromkeys(f.code for f in deciding)), seen, found)
    if not seen or not all(item.is_known for item in seen):
        blind = Finding(
            FindingCode.WITNESS_NO_COVERAGE,
            f"The {check_id} check did not see all that it needs, so it cannot claim: {claim}.",
            "See the check's coverage in the JSON report for what could not be read.",
            outcome="inconclusive",
        )
        return Check(check_id, "inconclusive", blind.code, seen, (*found, blind))
    return Check(check_id, "pass", str(AbsenceClaim(claim, seen)), seen, found)


def build_skipped_check(check_id: str, reason: str) -> Check:
    """A check that an earlier failure made impossible. It never counts towards a pass."""
    return Check(check_id, "skipped", reason)


def compute_verdict(checks: Sequence[Check]) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "block" in outcomes:
        return "block"
    return "pass" if outcomes == {"pass"} else "inconclusive"
