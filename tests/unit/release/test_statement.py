import json

import msgspec
import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from msgspec.structs import replace

from support.release_builder import (
    ARTIFACT_SHA256,
    BUILD_RECORD,
    CLEAN_SOURCE_STATE,
    COMMIT,
    INPUTS,
    PRIVATE_TEXT,
    make_gate_result,
    write_release,
)
from verify.base.errors import RefusedError
from verify.base.files import compute_sha256
from verify.base.git import SourceState
from verify.datamodel.result import Finding
from verify.release.sbom import build_sbom
from verify.release.statement import build_statement

OTHER_SHA256 = compute_sha256(b"other")


def build_statement_json(result, **overrides):
    arguments = {
        "name": "soul",
        "sha256": ARTIFACT_SHA256,
        "source": CLEAN_SOURCE_STATE,
        "rebuilt_sha256": ARTIFACT_SHA256,
        "companions": {"x": OTHER_SHA256},
    }
    return json.loads(msgspec.json.encode(build_statement(result, **arguments | overrides)))


def test_build_statement_records_subject_and_inputs():
    statement = build_statement_json(make_gate_result())
    definition = statement["predicate"]["buildDefinition"]
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    assert statement["subject"] == [{"name": "soul", "digest": {"sha256": ARTIFACT_SHA256}}]
    assert statement["predicate"]["runDetails"]["byproducts"] == [{"name": "x", "digest": {"sha256": OTHER_SHA256}}]
    assert definition["externalParameters"]["source"] == {"commit": COMMIT, "dirty": False, "absent": None}
    dependencies = definition["resolvedDependencies"]
    assert [(resource["annotations"]["role"], *resource["digest"].values()) for resource in dependencies] == [
        ("repository", COMMIT),
        ("contract", INPUTS.contract_sha256),
        ("lock", compute_sha256(b"lock")),
        ("source", compute_sha256(b"source")),
        ("runtime", compute_sha256(b"c")),
        ("runtime", compute_sha256(b"h")),
        ("snapshot", compute_sha256(b"snapshot")),
    ]


def test_build_statement_records_toolchain_and_gate_result():
    result = make_gate_result()
    internal_parameters = build_statement_json(result)["predicate"]["buildDefinition"]["internalParameters"]
    assert (internal_parameters["format"], internal_parameters["sandbox"]["name"]) == (1, "bubblewrap")
    assert (internal_parameters["toolchain"]["compiler"], internal_parameters["toolchain"]["glibc"]) == (
        "gcc 12",
        "2.34",
    )
    gate = internal_parameters["gate"]
    assert (gate["verdict"], gate["reportSeal"]) == ("pass", result.seal)
    assert [(finding["functions"], finding["locations"]) for finding in gate["hazards"]] == [
        (["session_end"], ["dist/soul.c:12"])
    ]
    assert [(finding["code"], finding["accepted"]) for finding in gate["accepted"]] == [
        ("boot.leak", "known, until 2099-01-01")
    ]


def test_build_statement_omits_memory_content():
    assert PRIVATE_TEXT not in json.dumps(build_statement_json(make_gate_result()))


def test_build_statement_records_reason_for_missing_commit():
    statement = build_statement_json(make_gate_result(), source=SourceState(None, None, "not in a git repository"))
    source = statement["predicate"]["buildDefinition"]["externalParameters"]["source"]
    assert source == {"commit": None, "dirty": None, "absent": "not in a git repository"}
    assert "gitCommit" not in json.dumps(statement)


UNRELEASABLE_RESULTS = {
    "not a pass: it is 'block'": make_gate_result([Finding("forget.unexpected", "lost", "fix")]),
    "not a pass: it is 'inconclusive'": make_gate_result(
        [Finding("witness.dead", "blind", "fix", outcome="inconclusive")]
    ),
    "not a pass: it is 'block'$": make_gate_result([Finding("build.failed", "no build", "fix")], build=None),
    "smoke run": make_gate_result(smoke=True),
    "without --deep": make_gate_result(deep=False),
    "split build": make_gate_result(build=replace(BUILD_RECORD, kind="split")),
    "smoke build": make_gate_result(build=replace(BUILD_RECORD, kind="smoke")),
    "the gate booted": make_gate_result(build=replace(BUILD_RECORD, sha256=OTHER_SHA256)),
    "changed afterwards": replace(make_gate_result(deep=False), deep=True),
    "never sealed": replace(make_gate_result(), seal=""),
    "no build": make_gate_result(build=None),
    "no sandbox": make_gate_result(sandbox=None),
    "lacks the digest": make_gate_result(inputs=replace(INPUTS, lock_sha256=None)),
}


@pytest.mark.parametrize("message", UNRELEASABLE_RESULTS)
def test_build_statement_rejects_unreleasable_result(message, tmp_path, signer):
    with pytest.raises(RefusedError, match=message):
        build_statement_json(UNRELEASABLE_RESULTS[message])
    with pytest.raises(RefusedError):
        write_release(tmp_path / "out", signer, result=UNRELEASABLE_RESULTS[message])
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["soul", "soul.debug"]


def test_build_statement_rejects_rebuild_with_different_digest():
    with pytest.raises(RefusedError, match="the rebuild gave"):
        build_statement_json(make_gate_result(), rebuilt_sha256=OTHER_SHA256)


def test_build_sbom_returns_valid_cyclonedx():
    sbom = build_sbom(make_gate_result(), "soul").decode()
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(sbom) is None
    assert validator.validate_str(sbom.replace("SHA-256", "SHA256")) is not None
    document = json.loads(sbom)
    assert document["metadata"]["component"]["hashes"][0]["content"] == ARTIFACT_SHA256
    assert [component["name"] for component in document["components"]] == [
        "dist/soul.c",
        "el_runtime",
        "libc.so.6",
        "libm.so.6",
    ]


def test_build_sbom_depends_only_on_build():
    reordered_inputs = replace(INPUTS, runtime_files=dict(reversed(INPUTS.runtime_files.items())))
    later_result = make_gate_result(started="2030-01-01T00:00:00Z", seconds=9.0, inputs=reordered_inputs)
    assert build_sbom(later_result, "soul") == build_sbom(make_gate_result(), "soul")
    other_sbom = build_sbom(make_gate_result(build=replace(BUILD_RECORD, sha256=OTHER_SHA256)), "soul")
    assert json.loads(other_sbom)["serialNumber"] != json.loads(build_sbom(later_result, "soul"))["serialNumber"]
