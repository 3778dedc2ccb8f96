"""Every file type that release 0.1.0 wrote loads without data loss. The samples are never regenerated."""

import gzip
import json
import tomllib

import jsonschema
import msgspec
import pytest

from support.paths import DATA_DIRECTORY, REPOSITORY_ROOT
from verify.contract.load import load_contract
from verify.contract.lock import load_lock
from verify.evaluation.compare import RecallComparison, compare_recall_files
from verify.evaluation.embeddings import EmbeddingRecording
from verify.evaluation.plan import load_plan
from verify.evaluation.recall_run import load_recall_run
from verify.evaluation.results import load_results
from verify.evaluation.sealed_files import load_sealed_document
from verify.recovery.difference import Difference, compare_snapshot_files
from verify.release.publish import publish_release
from verify.release.signers import load_expected_signer
from verify.release.verification import ExpectedContract, VerificationPolicy, verify_release
from verify.report.formats import REPORT_FORMATS, load_report, render_report

LOADERS = {
    "soul-contract.toml": load_contract,
    "soul-contract.lock": load_lock,
    "soul.report.json": load_report,
    "blocked.json": load_report,
    "diff.json": lambda file: msgspec.json.decode(file.read_bytes(), type=Difference),
    "recall.json": load_recall_run,
    "comparison.json": lambda file: load_sealed_document(file, "comparison", RecallComparison),
    "embeddings.json": lambda file: load_sealed_document(file, "recording of embeddings", EmbeddingRecording),
    "ablation.toml": lambda file: load_plan(file).document,
    "ablation.json": load_results,
}


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format1")
    for file in (DATA_DIRECTORY / "format1").iterdir():
        data = file.read_bytes()
        (directory / file.name.removesuffix(".gz")).write_bytes(gzip.decompress(data) if file.suffix == ".gz" else data)
    return directory


def assert_contains(loaded, stored, json_path="$"):
    """Assert that `loaded` has every value of `stored`, unchanged. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(loaded[key], value, f"{json_path}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(loaded, stored, strict=True)):
            assert_contains(*pair, f"{json_path}[{index}]")
    else:
        assert loaded == stored, json_path


@pytest.mark.parametrize("name", LOADERS)
def test_format1_file_loads_without_data_loss(sample_directory, name):
    parse_text = json.loads if name.endswith(".json") else tomllib.loads
    stored = parse_text((sample_directory / name).read_text())
    envelope = {key: stored[key] for key in ("format", "kind", "seal") if "kind" in stored}
    assert_contains(envelope | msgspec.to_builtins(LOADERS[name](sample_directory / name), enc_hook=str), stored)


@pytest.mark.parametrize(("name", "verdict"), [("soul.report.json", "PASS"), ("blocked.json", "BLOCK")])
def test_format1_report_matches_published_schema_and_renders(sample_directory, name, verdict):
    schema = json.loads((REPOSITORY_ROOT / "docs/report.schema.json").read_text())
    jsonschema.validate(json.loads((sample_directory / name).read_text()), schema)
    result = load_report(sample_directory / name)
    assert all(f"GATE {verdict}" in render_report(result, format) for format in REPORT_FORMATS if format != "json")


def test_format1_release_verifies_and_publishes_with_companions(sample_directory, tmp_path):
    contract = ExpectedContract.from_file(sample_directory / "soul-contract.toml")
    release = verify_release(
        sample_directory / "soul",
        VerificationPolicy(load_expected_signer(sample_directory / "release.pub"), None, (contract,)),
    )
    _, payload = load_expected_signer(sample_directory / "release.pub").verify_bundle(release.bundle)
    assert_contains(msgspec.to_builtins(release.statement), json.loads(payload))
    assert (
        release.statement.internal_parameters.gate.report_seal
        == load_report(sample_directory / "soul.report.json").seal
    )
    names = [f"{{artifact}}{suffix}" for suffix in ("", ".debug", ".report.json", ".cdx.json", ".sigstore.json")]
    assert publish_release(release, ["cp", *names, str(tmp_path)]) == 0
    assert (tmp_path / "soul.cdx.json").read_bytes() == (sample_directory / "soul.cdx.json").read_bytes()


def test_format1_recall_run_and_export_can_be_compared(sample_directory):
    assert compare_recall_files(sample_directory / "recall.json", sample_directory / "recall.json").exit_code == 0
    exported = compare_snapshot_files(
        sample_directory / "lost.json", sample_directory / "lost.json", None, False
    ).difference
    assert exported.before.nodes == len(json.loads((sample_directory / "lost.json").read_text())["nodes"]) > 0
