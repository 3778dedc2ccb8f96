"""The schema of `soul-contract.toml`. Field names are the file's keys.

Each table validates its own values on construction. `verify.contract.load` validates the constraints between tables.
"""

import re
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from verify.contract.values import (
    LOOPBACK_HOST,
    MAX_PORT,
    PLACEHOLDER_PATTERN,
    Address,
    Duration,
    is_request_match,
    normalize_address,
    parse_address,
    parse_clock,
    parse_duration,
    parse_request,
    parse_version,
)
from verify.runtime.nodes import BOOT_COUNTER_LABEL, Node, get_field_text, get_node_type

DEFAULT_PORT = 7770
_MAX_TICK_SECONDS = 60  # a longer tick would skip heartbeats
_MIN_ERROR_STATUS = 400
_NONVOLATILE_FIELDS = ("content", "id")
_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE_PATTERN = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_FRAMING_HEADERS = ("connection", "content-length", "transfer-encoding")
FINDING_CODE_PREFIXES = (
    "pin",
    "builtin",
    "build",
    "boot",
    "route",
    "forget",
    "store",
    "witness",
    "service",
    "audit",
    "sandbox",
    "release",
)

NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=1, le=MAX_PORT)]
HttpStatusCode = Annotated[int, Meta(ge=100, le=599)]
NonEmptyString = Annotated[str, Meta(min_length=1)]


class TomlTable(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SoulTable(TomlTable, frozen=True):
    source: NonEmptyString = "dist/soul.c"
    regenerate: str | tuple[str, ...] | None = None


class RuntimeTable(TomlTable, frozen=True):
    path: NonEmptyString
    version: NonEmptyString
    builtins: tuple[NonEmptyString, ...] = ()

    def __post_init__(self) -> None:
        parse_version(self.version)


class BuildTable(TomlTable, frozen=True):
    cflags: tuple[str, ...] = ("-O2",)
    libs: tuple[NonEmptyString, ...] = ("pthread", "m")
    toolchain: NonEmptyString = "cc"


class StoreTable(TomlTable, frozen=True):
    snapshot: NonEmptyString | None = None
    path: NonEmptyString = "{home}/.neuron/engram/snapshot.json"
    volatile: tuple[NonEmptyString, ...] = ()

    def __post_init__(self) -> None:
        for name in _NONVOLATILE_FIELDS:
            if any(fnmatchcase(name, glob) for glob in self.volatile):
                raise ValueError(f"`{name}` cannot be volatile: it is the memory itself")


class BootProfile(TomlTable, frozen=True):
    name: NonEmptyString
    env: dict[str, str] = {}


class BootTable(TomlTable, frozen=True):
    ready: Annotated[str, Meta(pattern="^/")] = "/health"
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 30
    port: Port | None = None
    forget_log: NonEmptyString | None = None
    window: Duration = "10m"
    tick: Duration = "0s"
    env: dict[str, str] = {}
    files: dict[str, str] = {}
    may_change: tuple[NonEmptyString, ...] = ()  # keys of `files`, or globs that match them
    profile: tuple[BootProfile, ...] = ()

    def __post_init__(self) -> None:
        parse_duration(self.window)
        if parse_duration(self.tick) > _MAX_TICK_SECONDS:
            raise ValueError(f"`tick` can be at most {_MAX_TICK_SECONDS} s, or heartbeats would be skipped")
        try:
            re.compile(self.forget_log or "")
        except re.error as error:
            raise ValueError(f"`forget_log` is not a regular expression: {error}") from error


class LimitsTable(TomlTable, frozen=True):
    memory_mb: PositiveInt = 4096
    disk_mb: PositiveInt = 4096
    output_mb: PositiveInt = 1024
    processes: PositiveInt = 256


class ForgetRule(TomlTable, frozen=True):
    label: NonEmptyString | None = None
    node_type: NonEmptyString | None = None
    ids: tuple[NonEmptyString, ...] = ()
    max: NonNegativeInt | None = None
    keep: NonNegativeInt | None = None
    older_than: Duration | None = None
    request: str | None = None  # a glob; the rule applies only while a matching request is served

    def __post_init__(self) -> None:
        if self.request is not None:
            parse_request(self.request)
        if not self.ids and not self.request:  # either of these both selects and bounds the deletions
            self._require_selector_and_bound()
        if self.label == BOOT_COUNTER_LABEL and (self.max or 0) > 1:
            raise ValueError(f"`max` for {BOOT_COUNTER_LABEL} cannot be more than 1: a boot replaces one counter")
        if self.older_than is not None:
            parse_duration(self.older_than)

    def _require_selector_and_bound(self) -> None:
        if not self.label and not self.node_type:
            raise ValueError("a forget rule needs `label`, `node_type` or `ids` to say what it matches")
        if self.max is None and self.keep is None and self.older_than is None:
            raise ValueError("a forget rule needs `max`, `keep` or `older_than` to bound it")

    def is_match(self, node_id: str, label: str | None, node_type: str | None) -> bool:
        return (
            (self.label is None or (label is not None and fnmatchcase(label, self.label)))
            and self.node_type in (None, node_type)
            and (not self.ids or node_id in self.ids)
        )

    def __str__(self) -> str:
        assignments = []
        for key, value in msgspec.structs.asdict(self).items():
            if value not in (None, ()):
                assignments.append(f"{key} = {msgspec.json.encode(value).decode()}")
        return ", ".join(assignments)


BOOT_COUNTER_RULE = ForgetRule(label=BOOT_COUNTER_LABEL, max=1)


class AcceptedFinding(TomlTable, frozen=True):
    code: NonEmptyString
    reason: NonEmptyString
    expires: date
    function: NonEmptyString | None = None

    def __post_init__(self) -> None:
        if self.code.partition(".")[0] not in FINDING_CODE_PREFIXES:
            raise ValueError(
                f"`{self.code}` is not a finding's code; copy one from a report, such as `audit.unguarded`"
            )


class Route(TomlTable, frozen=True):
    request: str
    json: Any = None
    headers: dict[str, str] = {}
    status: HttpStatusCode | None = None
    fields: tuple[NonEmptyString, ...] = ()
    equals: dict[str, Any] = {}
    contains: str | tuple[str, ...] = ()
    excludes: str | tuple[str, ...] = ()
    differs: bool = False
    refused: bool = False
    needs_snapshot: bool = False

    def __post_init__(self) -> None:
        parse_request(self.request)


FileCallName = Literal["open", "read", "write", "fsync", "close", "rename", "unlink", "truncate"]
ErrnoName = Literal["ENOSPC", "EIO", "EACCES", "EMFILE"]
OutageKind = Literal["down", "error", "hang", "empty", "half", "over"]


class FileCallSelector(TomlTable, frozen=True):
    """Selects the `nth` `call` from this step on, among those on a file under `{home}` whose name matches `file`."""

    call: FileCallName
    file: NonEmptyString = "*"
    nth: PositiveInt = 1

    def __post_init__(self) -> None:
        if "/" in self.file:
            raise ValueError('`file` is a glob of a name without its directory, such as "snapshot.json*"')


class FileCallFailure(FileCallSelector, frozen=True, kw_only=True):
    error: ErrnoName
    lasting: bool = False  # the failure repeats until the boot ends


class Outage(TomlTable, frozen=True):
    service: NonEmptyString  # a key of `ServicesTable.addresses`
    kind: OutageKind


class Step(Route, frozen=True):
    request: str = ""
    save: dict[str, str] = {}
    forget: tuple[ForgetRule, ...] = ()
    restart: bool = False
    repeat: Annotated[int, Meta(ge=1, le=100_000)] = 1
    keeps: tuple[NonEmptyString, ...] = ()
    explore: bool = False  # the request has the contract's headers, and any response is accepted
    names: tuple[str, ...] = ()  # the request may remove or change the records that these identify
    stores: tuple[NonEmptyString, ...] = ()  # texts that must be in memory if the request is acknowledged
    meanwhile: Step | None = None  # sent while this step's request is suspended inside a save
    held_at: Literal["write", "rename"] = "rename"
    may_change: tuple[NonEmptyString, ...] = ()
    fail: FileCallFailure | None = None
    kill: bool | FileCallSelector = False  # True kills the soul after the step
    second_instance: FileCallSelector | None = None
    outage: Outage | None = None
    clock: NonEmptyString | None = None
    pass_time: Duration = 0
    tick: Duration = 0  # during `pass_time`, each shorter wait of the soul is extended to this

    def __post_init__(self) -> None:
        if self.request:
            parse_request(self.request)
        if self.held_at != "rename" and not self.meanwhile:
            raise ValueError("`held_at` needs a `meanwhile`")
        if self.clock:
            parse_clock(self.clock)
        if parse_duration(self.tick) > parse_duration(self.pass_time):
            raise ValueError("`tick` needs a `pass_time` that is at least as long")

    @property
    def placeholders(self) -> set[str]:
        """The placeholder names in `request`, `json` and `headers`."""
        return set(PLACEHOLDER_PATTERN.findall(f"{self.request} {self.json} {self.headers}"))

    @property
    def has_injected_fault(self) -> bool:
        return bool(self.fail or self.kill or self.second_instance or self.outage)

    @property
    def has_fault_or_clock_change(self) -> bool:
        return bool(self.has_injected_fault or self.clock or parse_duration(self.pass_time))


class Scenario(TomlTable, frozen=True):
    name: NonEmptyString
    step: Annotated[tuple[Step, ...], Meta(min_length=1)]
    store: Literal["whole", "miniature", "large"] = "whole"


class ExploreTable(TomlTable, frozen=True):
    skip: tuple[str, ...] = ()  # globs, such as "POST /api/admin/*"
    requests: PositiveInt = 400  # the maximum for each route

    def __post_init__(self) -> None:
        for pattern in self.skip:
            parse_request(pattern)

    def is_skipped(self, request: str) -> bool:
        return any(is_request_match(pattern, request) for pattern in self.skip)


class EmbedderTable(TomlTable, frozen=True):
    dimensions: Annotated[int, Meta(ge=2, le=65536)] = 768
    port: Port = 11434


class EngramTable(TomlTable, frozen=True):
    port: Port = 8742


class Stub(TomlTable, frozen=True):
    port: Port
    host: NonEmptyString = LOOPBACK_HOST
    request: str | None = None
    status: HttpStatusCode = 200
    json: Any = None
    body: str = ""
    headers: dict[str, str] = {}  # of the response

    def __post_init__(self) -> None:
        if self.request is not None:
            parse_request(self.request)
        for name, value in self.headers.items():
            if not (_HEADER_NAME_PATTERN.fullmatch(name) and _HEADER_VALUE_PATTERN.fullmatch(value)):
                raise ValueError(f"`headers` has an invalid name or a control character in the entry {name!r}")
            if name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"`headers` cannot set {name}: the gate sets it")


class ServicesTable(TomlTable, frozen=True):
    offline: tuple[NonEmptyString, ...] = ()
    embedder: EmbedderTable | None = None
    engram: EngramTable | None = None
    stub: tuple[Stub, ...] = ()

    def __post_init__(self) -> None:
        for address in self.offline:
            parse_address(address)

    @property
    def addresses(self) -> dict[str, Address]:
        """The address of each mock service, by the name that `Outage.service` uses."""
        services = {"embedder": self.embedder, "engram": self.engram}
        addresses = {name: Address(LOOPBACK_HOST, service.port) for name, service in services.items() if service}
        for stub in self.stub:
            address = normalize_address(stub.host, stub.port)
            if address not in addresses.values():
                addresses[str(address)] = address
        return addresses


class RecallEmbedderTable(TomlTable, frozen=True):
    """The user's own embedding server. Only measurements use it; the gate's boots never do."""

    url: str
    recording: NonEmptyString = "embeddings.json"
    env: dict[str, str] = {}

    def __post_init__(self) -> None:
        match = re.fullmatch(r"https?://([^/@]+)(/[\w.~-]+)*/?", self.url)
        if not match:
            raise ValueError('`url` must be a server\'s address with no password, such as "http://127.0.0.1:11434"')
        parse_address(match[1])


class RecallTable(TomlTable, frozen=True):
    request: str
    gold: NonEmptyString | None = None
    k: PositiveInt = 5
    json: Any = None
    headers: dict[str, str] = {}
    topics: NonEmptyString | None = None  # if it is set, `gold` is in the TREC qrels format
    results: NonEmptyString | None = None  # the response field that contains the ranked list
    id: NonEmptyString | None = None  # the field of a list item that contains its node id
    profile: NonEmptyString | None = None
    unknown_ids: Literal["refuse", "score"] = "refuse"
    embedder: RecallEmbedderTable | None = None

    def __post_init__(self) -> None:
        parse_request(self.request)


class ContractDocument(TomlTable, frozen=True):
    """The contents of a contract file."""

    runtime: RuntimeTable
    format: Literal[1] = 1
    soul: SoulTable = SoulTable()
    build: BuildTable = BuildTable()
    store: StoreTable = StoreTable()
    boot: BootTable = field(default_factory=BootTable)
    limits: LimitsTable = LimitsTable()
    forget: tuple[ForgetRule, ...] = ()
    accept: tuple[AcceptedFinding, ...] = ()
    route: tuple[Route, ...] = ()
    scenario: tuple[Scenario, ...] = ()
    explore: ExploreTable = ExploreTable()
    services: ServicesTable = ServicesTable()
    recall: RecallTable | None = None

    @property
    def port(self) -> int:
        return self.boot.port or DEFAULT_PORT

    @property
    def boot_forget_rules(self) -> tuple[ForgetRule, ...]:
        """The rules that apply throughout a boot, including the implicit rule for the boot counter."""
        return (BOOT_COUNTER_RULE, *(rule for rule in self.forget if rule != BOOT_COUNTER_RULE and not rule.request))

    @property
    def success_routes(self) -> list[Route]:
        """The routes and steps whose requests are expected to succeed."""
        routes = list(self.route)
        for scenario in self.scenario:
            routes += scenario.step
        return [
            route for route in routes if route.request and not route.refused and (route.status or 0) < _MIN_ERROR_STATUS
        ]

    def get_request_forget_rules(self, request: str) -> tuple[ForgetRule, ...]:
        """Return the rules that apply only while `request` is served."""
        return tuple(rule for rule in self.forget if rule.request and is_request_match(rule.request, request))

    def has_matching_forget_rule(self, node: Node) -> bool:
        """Return whether one of `boot_forget_rules` matches `node`."""
        return any(
            rule.is_match(node["id"], get_field_text(node, "label"), get_node_type(node))
            for rule in self.boot_forget_rules
        )


class Contract(ContractDocument, frozen=True, kw_only=True):
    """A contract document, with the path and the digest of its file."""

    file: Path
    sha256: str

    @property
    def root(self) -> Path:
        """The directory that the contract's paths are relative to."""
        return self.file.parent

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock")
