"""The schema of the signed document: an in-toto v1 statement that holds SLSA provenance v1.

These types are a stored format, so they are separate from the gate's data model and change only with FORMAT_VERSION.
"""

from msgspec import Struct, field

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
BUILD_TYPE = "urn:verify-soul-contract:release"
BUILDER_ID = "urn:verify-soul-contract"
FORMAT_VERSION = 1


class _CamelCaseStruct(Struct, frozen=True, rename="camel"):
    pass


class Resource(_CamelCaseStruct, frozen=True, omit_defaults=True):
    name: str
    digest: dict[str, str]
    annotations: dict[str, str] = {}


class Source(_CamelCaseStruct, frozen=True):
    commit: str | None
    dirty: bool | None
    absent: str | None


class ExternalParameters(_CamelCaseStruct, frozen=True):
    source: Source
    contract: Resource
    runtime_version: str
    strict: bool
    base: str | None


class Toolchain(_CamelCaseStruct, frozen=True):
    kind: str
    compiler: str
    linker: str
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    glibc: str | None


class Sandbox(_CamelCaseStruct, frozen=True):
    name: str
    not_confined: tuple[str, ...]


class SignedFinding(_CamelCaseStruct, frozen=True):
    """Omits the message, nodes and output: they may quote a memory, and a statement may be public."""

    code: str
    functions: tuple[str, ...]
    locations: tuple[str, ...]
    accepted: str | None


class Rollback(_CamelCaseStruct, frozen=True):
    """The release that this one was upgraded from and rolled back to."""

    name: str
    commit: str
    outcome: str


class Gate(_CamelCaseStruct, frozen=True):
    verdict: str
    deep: bool
    smoke: bool
    checks: tuple[str, ...]
    scope: tuple[str, ...]
    loosened: tuple[str, ...]
    hazards: tuple[SignedFinding, ...]
    accepted: tuple[SignedFinding, ...]
    report_seal: str
    booted_sha256: str
    rebuilt_sha256: str
    rollback: Rollback | None = None  # None if no rollback was tried; `scope` gives the reason


class InternalParameters(_CamelCaseStruct, frozen=True):
    format: int
    toolchain: Toolchain
    sandbox: Sandbox
    gate: Gate


class BuildDefinition(_CamelCaseStruct, frozen=True):
    build_type: str
    external_parameters: ExternalParameters
    internal_parameters: InternalParameters
    resolved_dependencies: tuple[Resource, ...]


class Builder(_CamelCaseStruct, frozen=True):
    id: str
    version: dict[str, str]


class Metadata(_CamelCaseStruct, frozen=True):
    started_on: str


class RunDetails(_CamelCaseStruct, frozen=True):
    builder: Builder
    metadata: Metadata
    byproducts: tuple[Resource, ...]


class Provenance(_CamelCaseStruct, frozen=True):
    build_definition: BuildDefinition
    run_details: RunDetails


class Statement(_CamelCaseStruct, frozen=True, kw_only=True):
    type: str = field(name="_type")
    subject: tuple[Resource, ...]
    predicate_type: str
    predicate: Provenance

    @property
    def external_parameters(self) -> ExternalParameters:
        return self.predicate.build_definition.external_parameters

    @property
    def internal_parameters(self) -> InternalParameters:
        return self.predicate.build_definition.internal_parameters
