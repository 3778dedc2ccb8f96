"""Build the statement to sign from a gate result. This module does no I/O.

A statement exists only for a sealed PASS of a deep run on a whole build, whose executable was booted and then rebuilt
identically. No argument relaxes that, and verification applies the same conditions through `require_releasable`.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from verify.base.errors import RefusedError
from verify.base.git import SourceState
from verify.datamodel.result import Finding, Inputs, Result
from verify.release import provenance as slsa
from verify.release.libraries import LinkedLibrary


def build_statement(
    result: Result,
    *,
    name: str,
    sha256: str,
    source: SourceState,
    rebuilt_sha256: str,
    companions: Mapping[str, str],
    libraries: Sequence[LinkedLibrary] = (),
) -> slsa.Statement:
    """Return the statement for the artifact `name`. `companions` maps the adjacent files' names to their SHA-256."""
    if result.seal != result.attach_seal().seal:
        raise RefusedError("the report's seal does not match: it was never sealed, or was changed afterwards")
    _require_pass(result.verdict)
    build = result.build
    sandbox = result.sandbox
    inputs = result.inputs
    if build is None or sandbox is None:
        raise RefusedError("the report records no build or no sandbox, so nothing shows that these bytes were booted")
    external_parameters = slsa.ExternalParameters(
        source=slsa.Source(source.commit, source.is_dirty, source.no_commit_reason),
        contract=_build_resource(inputs.contract, inputs.contract_sha256),
        runtime_version=inputs.runtime_version,
        strict=result.strict,
        base=result.base,
    )
    internal_parameters = slsa.InternalParameters(
        format=slsa.FORMAT_VERSION,
        toolchain=slsa.Toolchain(build.kind, build.compiler, build.linker, build.flags, build.libraries, build.glibc),
        sandbox=slsa.Sandbox(sandbox.name, sandbox.not_confined),
        gate=slsa.Gate(
            verdict=result.verdict,
            deep=result.deep,
            smoke=result.smoke,
            checks=tuple(check.id for check in result.checks),
            scope=result.scope,
            loosened=result.loosened,
            hazards=tuple(_build_signed_finding(finding) for finding in result.findings if finding.hazard),
            accepted=tuple(
                _build_signed_finding(finding) for finding in result.findings if finding.accepted is not None
            ),
            report_seal=result.seal,
            booted_sha256=build.sha256,
            rebuilt_sha256=rebuilt_sha256,
            rollback=_summarize_rollback(result),
        ),
    )
    require_releasable(internal_parameters, sha256)
    dependencies = tuple(_list_dependencies(inputs, source, libraries))
    return slsa.Statement(
        type=slsa.STATEMENT_TYPE,
        # Companions are byproducts: as subjects, a verifier would accept a debug file as the soul.
        subject=(_build_resource(name, sha256),),
        predicate_type=slsa.PREDICATE_TYPE,
        predicate=slsa.Provenance(
            slsa.BuildDefinition(slsa.BUILD_TYPE, external_parameters, internal_parameters, dependencies),
            slsa.RunDetails(
                slsa.Builder(slsa.BUILDER_ID, {"verify-soul-contract": result.tool_version}),
                slsa.Metadata(_format_timestamp(result.started)),
                tuple(_build_resource(*companion) for companion in sorted(companions.items())),
            ),
        ),
    )


def require_releasable(parameters: slsa.InternalParameters, sha256: str) -> None:
    """Raise RefusedError unless `parameters` describe a run that permits releasing the artifact `sha256`."""
    gate = parameters.gate
    _require_pass(gate.verdict)
    if gate.smoke:
        raise RefusedError("the verdict comes from a smoke run, which is never released")
    if not gate.deep:
        raise RefusedError("the verdict comes from a run without --deep, which is never released")
    if parameters.toolchain.kind != "whole":
        raise RefusedError(f"the gate checked a {parameters.toolchain.kind} build, and only a whole build is released")
    if gate.booted_sha256 != sha256:
        raise RefusedError(f"the gate booted sha256:{gate.booted_sha256}, not the artifact, sha256:{sha256}")
    if gate.rebuilt_sha256 != sha256:
        raise RefusedError(f"the rebuild gave sha256:{gate.rebuilt_sha256}, not the artifact, sha256:{sha256}")


def _format_timestamp(timestamp: str) -> str:
    """Return `timestamp` as in-toto requires it: RFC 3339 in UTC, with the suffix `Z`."""
    return datetime.fromisoformat(timestamp).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _require_pass(verdict: str) -> None:
    if verdict != "pass":
        raise RefusedError(f"the verdict is not a pass: it is {verdict!r}")


def _list_dependencies(
    inputs: Inputs, source: SourceState, libraries: Sequence[LinkedLibrary]
) -> Iterator[slsa.Resource]:
    if not (inputs.source_sha256 and inputs.lock_sha256 and inputs.runtime_files):
        raise RefusedError("the report lacks the digest of the source, the lock or the runtime")
    if source.commit:
        yield slsa.Resource("repository", {"gitCommit": source.commit}, {"role": "repository"})
    yield _build_resource(inputs.contract, inputs.contract_sha256, role="contract")
    yield _build_resource("lock", inputs.lock_sha256, role="lock")
    yield _build_resource(inputs.source, inputs.source_sha256, role="source")
    for name, sha256 in sorted(inputs.runtime_files.items()):
        yield _build_resource(name, sha256, role="runtime")
    if inputs.snapshot_sha256:
        yield _build_resource("snapshot", inputs.snapshot_sha256, role="snapshot")
    for library in libraries:
        annotations = {"version": library.version} if library.version else {}
        yield _build_resource(library.name, library.sha256, role="library", **annotations)


def _summarize_rollback(result: Result) -> slsa.Rollback | None:
    if not result.previous:
        return None
    codes: list[str] = []
    for check in result.checks:
        if check.id == "rollback":
            codes.extend(finding.code for finding in check.findings)
    return slsa.Rollback(result.previous.name, result.previous.commit, ", ".join(dict.fromkeys(codes)) or "no loss")


def _build_resource(name: str, sha256: str, **annotations: str) -> slsa.Resource:
    return slsa.Resource(name, {"sha256": sha256}, annotations)


def _build_signed_finding(finding: Finding) -> slsa.SignedFinding:
    locations = tuple(
        f"{location.file}:{location.line}" if location.line else location.file for location in finding.locations
    )
    return slsa.SignedFinding(finding.code, finding.functions, locations, finding.accepted)
