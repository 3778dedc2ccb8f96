import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH
from verify.base.errors import InputError, RefusedError
from verify.gate.outputs import BENCHMARK_MARKER_FILE_NAME


@pytest.mark.parametrize(
    ("build_settings", "expected_message"),
    [
        ({"toolchain": "no-such-cc"}, "`no-such-cc` is not installed"),
        ({"cflags": ["-fno-such-flag"]}, "does not work with .*-fno-such-flag"),
        ({"libs": ["nosuchlib"]}, "library `nosuchlib` is not installed"),
        ({"libs": ["lib/libgone.a"]}, "library `lib/libgone.a` is not installed"),
        ({"regenerate": []}, "`regenerate` is empty"),
    ],
)
def test_gate_rejects_invalid_build_settings(minimal_soul, build_settings, expected_message):
    with pytest.raises(InputError, match=rf"soul-contract\.toml.*{expected_message}"):
        minimal_soul.write_contract(**build_settings).get_preflight_findings()


def test_gate_rejects_compiler_that_cannot_be_executed(minimal_soul):
    with pytest.raises(InputError, match="broken: cannot run it"):
        minimal_soul.write_file("broken", "\0", 0o755).write_contract(toolchain="./broken").get_preflight_findings()


def test_gate_reports_missing_header_or_source(minimal_soul):
    with pytest.raises(InputError, match=r"dist/soul\.c includes <no/such\.h>"):
        minimal_soul.write_soul("#include <no/such.h>").get_preflight_findings()
    assert "gone.h" in minimal_soul.write_soul('#include "gone.h"').get_preflight_findings()["build.compile"][0].message
    (minimal_soul.root / SOUL_PATH).unlink()
    with pytest.raises(InputError, match=r"soul\.c: cannot read it"):
        minimal_soul.get_preflight_findings()


def test_gate_rejects_unwritable_output_directory(minimal_soul):
    with pytest.raises(InputError, match="file/out"):
        minimal_soul.write_file("file", "kept").get_preflight_findings(out=minimal_soul.root / "file" / "out")
    assert (minimal_soul.root / "file").read_text() == "kept"


def test_gate_refuses_artifact_from_benchmark_only_directory(minimal_soul):
    with pytest.raises(RefusedError, match="benchmark-only"):
        minimal_soul.write_file(f"../{BENCHMARK_MARKER_FILE_NAME}", "").get_preflight_findings(
            out=minimal_soul.root / "out"
        )


@pytest.mark.parametrize(
    ("arguments", "corrupted_file", "expected_status"),
    [
        (["check"], SOUL_PATH, 1),
        (["check"], CONTRACT_PATH, 2),
        (["check", "--report", "nonsense"], None, 2),
        (["check", "--snapshot", "gone.json"], None, 2),
        (["release", "--nonsense"], None, 2),
        (["release", "--key", "gone.pem"], None, 2),
    ],
)
def test_cli_removes_earlier_artifacts_when_run_does_not_pass(repo, arguments, corrupted_file, expected_status):
    output_directory = repo.root / "out"
    output_directory.mkdir()
    for name in ("soul", "soul.debug", "soul.sigstore.json", "notes"):
        (output_directory / name).touch()
    if corrupted_file:
        repo.append_text(corrupted_file, "#error no\n[")
    process = repo.run_cli(*arguments, "--out", output_directory)
    assert process.returncode == expected_status
    assert "Traceback" not in process.stderr
    assert [file.name for file in output_directory.iterdir()] == ["notes"]
