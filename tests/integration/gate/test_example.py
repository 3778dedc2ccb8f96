"""The shipped example passes, and its faulty variant blocks."""

from support.soul_repo import SoulRepo, get_deciding_findings, get_finding_codes


def test_gate_passes_example_with_one_counter_deletion_and_no_hazard(tmp_path):
    result = SoulRepo(tmp_path / "repo", full_size=True).run_gate(strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    boot = next(boot for boot in result.boots if boot.name == "snapshot")
    (counter,) = [deletion.loss for deletion in boot.deletions if deletion.loss.label == "soul:boot_count"]
    assert set(counter.witnesses) == {"log", "tap", "memory", "disk"}
    assert "mem_boot_count_inc" in counter.stack


def test_gate_blocks_faulty_example_and_names_memories_and_function(tmp_path):
    result = SoulRepo(tmp_path / "repo", faulty=True).run_gate()
    assert result.verdict == "block"
    assert "forget.unexpected" in get_finding_codes(result)
    findings = [finding for finding in get_deciding_findings(result) if "mem_boot_count_inc" in finding.functions]
    lost_node_types = {node.node_type for finding in findings for node in finding.nodes if not node.canary}
    assert {"Identity", "Value"} & lost_node_types
