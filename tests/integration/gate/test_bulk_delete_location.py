"""The source location of a deletion that happens inside a builtin."""

from support.soul_repo import SOUL_PATH, get_deciding_findings


def test_source_locations_name_the_bulk_delete_call(repo):
    repo.replace_text(SOUL_PATH, "engram_prune_telemetry(172800000)", "engram_prune_telemetry(1)")
    findings = get_deciding_findings(repo.run_gate())
    notes = [finding.locations[0].note for finding in findings if finding.functions]
    assert notes
    assert all(note.endswith("calls engram_prune_telemetry") for note in notes)
