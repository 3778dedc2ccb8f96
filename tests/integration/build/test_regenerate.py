import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH
from verify.checks.preflight.generated_source import check_generated_source
from verify.datamodel.source import RegenerationResult


def test_gate_passes_fresh_source_without_scope_caveat(repo):
    (repo.root / "soul é.el").write_bytes((repo.root / SOUL_PATH).read_bytes())
    result = repo.replace_text(CONTRACT_PATH, "[soul]", '[soul]\nregenerate = ["cat", "soul é.el"]').run_gate()
    assert result.verdict == "pass"
    assert "fresh" in [check.id for check in result.checks]
    assert not any("fresh" in line for line in result.scope)


def test_gate_blocks_stale_source_at_first_differing_line(minimal_soul):
    minimal_soul.write_contract(regenerate="sed s/1/2/ dist/soul.c > $TMPDIR/c && cat $TMPDIR/c")
    (finding,) = minimal_soul.get_preflight_findings()["build.stale"]
    assert (finding.outcome, finding.locations[0].line) == ("block", 2)
    assert "show(1)" in finding.message
    assert "show(2)" in finding.message


@pytest.mark.parametrize(
    ("regenerated_source", "expected_outcome"),
    [(b"a\nb", "pass"), (b"a\n", "block"), (b"a\nb\nc\n", "block"), (b"", "block")],
)
def test_check_generated_source_ignores_only_line_endings_and_bom(regenerated_source, expected_outcome):
    check = check_generated_source("soul.c", b"\xef\xbb\xbfa\r\nb\r\n", RegenerationResult(0, regenerated_source, ""))
    assert check.outcome == expected_outcome


@pytest.mark.parametrize("command", ["cat dist/soul.c; exit 3", ["no-such-elc"]])
def test_gate_is_inconclusive_when_regenerate_command_fails(minimal_soul, command):
    findings_by_code = minimal_soul.write_contract(regenerate=command).get_preflight_findings()
    assert findings_by_code["build.regenerate"][0].outcome == "inconclusive"


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_regenerate_command_cannot_modify_repository_and_does_not_pass(minimal_soul, sandbox):
    minimal_soul.write_contract(
        regenerate="rm rt/el_runtime.h || :; touch new || :; echo > dist/soul.c || :; cat dist/soul.c"
    )
    contents_before = {file: file.read_bytes() for file in minimal_soul.root.rglob("*") if file.is_file()}
    assert minimal_soul.get_preflight_findings(sandbox=sandbox).keys() == {"build.regenerate"}
    assert {file: file.read_bytes() for file in minimal_soul.root.rglob("*") if file.is_file()} == contents_before
