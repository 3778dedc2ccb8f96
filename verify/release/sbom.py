"""A CycloneDX bill of materials. It has no timestamp and no random value, so equal builds give equal files."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from verify.base.errors import RefusedError
from verify.datamodel.result import BuildRecord, Inputs, Result
from verify.release.libraries import LinkedLibrary

SPEC_VERSION = "1.6"
_TOOL_NAME = "verify-soul-contract"
_SHARED_DESCRIPTION = "Loaded at run time from the host"
_STATIC_DESCRIPTION = "Linked into the executable"
_SHORT_DIGEST_LENGTH = 12  # hex digits that distinguish static libraries of the same name in a bom-ref

type _JsonObject = dict[str, Any]


def build_sbom(result: Result, artifact_name: str, libraries: Sequence[LinkedLibrary] = ()) -> bytes:
    build = result.build
    inputs = result.inputs
    if build is None or inputs.source_sha256 is None:
        raise RefusedError("the report records no build, so there is nothing to list")
    components = [
        _build_component("file", "source", inputs.source, inputs.source_sha256),
        _build_runtime_component(inputs),
        *map(_build_library_component, libraries),
        *_build_fileless_library_components(build, libraries),
    ]
    artifact = _build_artifact_component(artifact_name, build)
    tool = {"type": "application", "name": _TOOL_NAME, "version": result.tool_version}
    body = {
        "metadata": {"tools": {"components": [tool]}, "component": artifact},
        "components": components,
        "dependencies": [{"ref": artifact["bom-ref"], "dependsOn": [component["bom-ref"] for component in components]}],
    }
    serial_number = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(body))
    header = {"bomFormat": "CycloneDX", "specVersion": SPEC_VERSION, "serialNumber": serial_number.urn, "version": 1}
    return (json.dumps(header | body, indent=2) + "\n").encode()


def _build_artifact_component(name: str, build: BuildRecord) -> _JsonObject:
    properties = {"compiler": build.compiler, "linker": build.linker, "lowest-glibc": build.glibc}
    component = _build_component("application", "artifact", name, build.sha256)
    component["properties"] = [
        {"name": f"{_TOOL_NAME}:{key}", "value": value} for key, value in properties.items() if value
    ]
    return component


def _build_runtime_component(inputs: Inputs) -> _JsonObject:
    component = _build_component("library", "runtime", "el_runtime")
    component["version"] = inputs.runtime_version
    component["components"] = [
        _build_component("file", "runtime-file", name, sha256) for name, sha256 in sorted(inputs.runtime_files.items())
    ]
    return component


def _build_library_component(library: LinkedLibrary) -> _JsonObject:
    role = "shared" if library.is_shared else f"static:{library.sha256[:_SHORT_DIGEST_LENGTH]}"
    component = _build_component("library", role, library.name, library.sha256)
    if library.version:
        component["version"] = library.version
    if library.purl:
        component["purl"] = library.purl
    component["description"] = _SHARED_DESCRIPTION if library.is_shared else _STATIC_DESCRIPTION
    return component


def _build_fileless_library_components(build: BuildRecord, libraries: Sequence[LinkedLibrary]) -> list[_JsonObject]:
    """Describe the shared libraries that have no file in `libraries`: zig links against stubs of the C library."""
    names = sorted(set(build.libraries) - {library.name for library in libraries})
    return [_build_component("library", "shared", name) | {"description": _SHARED_DESCRIPTION} for name in names]


def _build_component(component_type: str, role: str, name: str, sha256: str | None = None) -> _JsonObject:
    component: _JsonObject = {"type": component_type, "bom-ref": f"{role}:{name}", "name": name}
    if sha256:
        component["hashes"] = [{"alg": "SHA-256", "content": sha256}]
    return component
