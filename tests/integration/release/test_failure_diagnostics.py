"""Reports identify the store that failed and the source line that caused the loss."""

import json
import shutil

import pytest

from support.release_gate import (
    gate_without_deep_trials,  # noqa: F401
    run_release,
)
from support.soul_repo import RUNTIME_PATH, SNAPSHOT_PATH, SoulRepo, get_deciding_findings
from verify.report.formats import REPORT_FORMATS, render_report
from verify.report.terminal import print_result


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    repo = SoulRepo(tmp_path_factory.mktemp("incident") / "repo", faulty=True)
    return repo, repo.run_gate()


def read_source_line(repo, location):
    return (repo.root / location.file).read_text().split("\n")[location.line - 1]


def get_forget_findings(findings):
    return [finding for finding in findings if finding.code.startswith("forget.")]


def test_forget_finding_always_has_location(incident):
    _, result = incident
    forget_findings = get_forget_findings(result.findings)
    assert forget_findings
    assert all(finding.locations for finding in forget_findings)


def test_forget_finding_locates_its_call_and_its_search(incident):
    repo, result = incident
    worst_finding = next(
        finding
        for finding in result.findings
        if finding.code == "forget.unexpected" and "mem_boot_count_inc" in finding.functions
    )
    call, search, *other_locations = worst_finding.locations
    assert "mem_forget(old_id)" in read_source_line(repo, call)
    assert f'{worst_finding.search.builtin}(EL_STR("soul:boot_count")' in read_source_line(repo, search)
    assert worst_finding.search.query == "soul:boot_count"
    assert '"soul:boot_count"' in search.note
    assert "engram_forget(" in read_source_line(repo, other_locations[0])


def test_sarif_report_locates_call_and_relates_search(incident):
    _, result = incident
    first_result = json.loads(render_report(result, "sarif"))["runs"][0]["results"][0]
    assert (
        first_result["locations"][0]["physicalLocation"]["region"]["startLine"]
        == result.findings[0].locations[0].line
        > 1
    )
    assert result.findings[0].search.query in first_result["relatedLocations"][0]["message"]["text"]


def test_incident_report_lists_user_memories_first_and_suggests_no_rule(incident, capsys):
    repo, result = incident
    worst_finding = result.findings[0]
    loss_count = int(worst_finding.message.partition(" of your memories in one boot")[0].split()[-1])
    assert 0 < loss_count <= min(worst_finding.search.hits, len(repo.read_snapshot_nodes()))
    assert not any("[[forget]]" in finding.remedy for finding in result.findings)
    assert not any("deleted 1 nodes" in finding.message for finding in result.findings)
    print_result(result)
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("forget.") for line in lines) > 1
    assert sum("audit.un" in line for line in lines) == 1


def test_forget_finding_in_main_has_only_that_location(repo):
    repo.insert_at_boot(f'engram_forget(EL_STR("{repo.read_snapshot_nodes()[0]["id"]}"));')
    (finding,) = (finding for finding in get_deciding_findings(repo.run_gate()) if finding.code == "forget.unexpected")
    assert [
        repo.read_snapshot_nodes()[0]["id"] in read_source_line(repo, location) for location in finding.locations
    ] == [True]


def test_forget_finding_inside_builtin_locates_its_caller(repo):
    repo.insert_at_boot("engram_remove_layer(1);").replace_text(
        f"{RUNTIME_PATH}/engram_store.c", "layer_id == DEFAULT_LAYER ? 0 : ", ""
    )
    worst_finding = next(
        finding for finding in get_deciding_findings(repo.run_gate()) if finding.code == "forget.unexpected"
    )
    assert "engram_remove_layer(1)" in read_source_line(repo, worst_finding.locations[0])


def test_forget_finding_of_release_executable_lists_every_candidate_call(repo):
    repo.add_declarations("extern char *program_invocation_short_name;")
    repo.insert_at_boot("""if (*program_invocation_short_name == 's') mem_forget(json_get(json_array_get(
        engram_scan_nodes_json(1, 0), 0), EL_STR("id")));""")
    forget_findings = [
        finding for finding in get_deciding_findings(repo.run_gate()) if finding.code.startswith("forget.")
    ]
    assert forget_findings
    assert all(
        any("engram_forget(" in read_source_line(repo, location) for location in finding.locations)
        for finding in forget_findings
    )


@pytest.fixture
def multi_store_repo(repo):
    """A repository with two snapshots, of which only bo.json has the node `only-bo`."""
    (repo.root / "stores").mkdir()
    store = json.loads((repo.root / SNAPSHOT_PATH).read_bytes())
    shutil.copy(repo.root / SNAPSHOT_PATH, repo.root / "stores/cy.json")
    store["nodes"].append(store["nodes"][0] | {"id": "only-bo"})
    (repo.root / "stores/bo.json").write_text(json.dumps(store))
    return repo


def test_report_identifies_failed_store(multi_store_repo):
    multi_store_repo.insert_at_boot('mem_forget(EL_STR("only-bo"));')
    process = multi_store_repo.run_cli("check", "--snapshot", "stores/bo.json", "--snapshot", "stores/cy.json")
    assert process.returncode == 1
    assert "Stores: 1 of 2 failed" in process.stdout
    assert "in stores/bo.json" in " ".join(process.stdout.split())
    result = multi_store_repo.run_gate(snapshots=(multi_store_repo.root / "stores",))
    assert [(store.file[-7:], store.findings) for store in result.stores] == [
        ("bo.json", ("forget.unexpected",)),
        ("cy.json", ()),
    ]
    assert all("1 of 2 failed" in render_report(result, format) for format in set(REPORT_FORMATS) - {"json"})


def test_release_checks_snapshot_directory_and_keeps_stores_of_pass(multi_store_repo, signer, key_files, tmp_path):
    result = run_release(
        multi_store_repo, signer, key_files[0], snapshots=(multi_store_repo.root / "stores",), keep=tmp_path / "kept"
    )
    assert (result.verdict, [store.findings for store in result.stores]) == ("pass", [(), ()])
    assert all(any(tmp_path.glob(f"kept/*/*{name}-json*/store-before.json")) for name in ("bo", "cy"))
    assert multi_store_repo.run_cli("verify-release", "out/soul", "--key", key_files[1]).returncode == 0
