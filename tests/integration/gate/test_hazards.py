"""A hazard decides the verdict only under `--strict`, and `[[accept]]` covers hazards but not real losses."""

from datetime import date

import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_finding_codes
from support.soul_variants import (
    add_snapshot_nodes,
    assert_passes,
    filter_findings,
    get_lost_nodes,
    make_memory_node,
    remove_snapshot,
)
from verify.checks.accept import apply_accept_entries
from verify.contract.model import AcceptedFinding
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import Finding, build_check


def prune_counters_by_text_search(repo):
    repo.replace_text(SOUL_PATH, "counters = engram_find_by_label_json", "counters = engram_search_json")


def add_accept_entries(repo, *codes):
    entries = (f'[[accept]]\ncode = "{code}"\nreason = "known"\nexpires = 2999-01-01' for code in codes)
    repo.append_text(CONTRACT_PATH, "\n".join(entries))


def test_quoted_key_hazard_blocks_only_when_strict_and_not_accepted(repo):
    prune_counters_by_text_search(repo)
    remove_snapshot(repo)
    result = repo.run_gate()
    assert_passes(result)
    (finding,) = filter_findings(result, "forget.quoted_key")
    assert finding.hazard
    assert "mem_boot_count_inc" in finding.functions
    assert finding.nodes[0].canary

    hazard_codes = ("forget.quoted_key", "audit.unguarded", "audit.unexercised")
    assert get_finding_codes(repo.run_gate(strict=True)) == set(hazard_codes)
    add_accept_entries(repo, *hazard_codes)
    assert_passes(repo.run_gate(strict=True))


def test_gate_blocks_deletion_of_real_memory_that_quotes_key_despite_accept_entries(repo):
    prune_counters_by_text_search(repo)
    add_snapshot_nodes(repo, make_memory_node("quote", "We discussed soul:boot_count today."))
    add_accept_entries(repo, "forget.unexpected", "forget.quoted_key")
    result = repo.run_gate()
    assert (result.verdict, get_lost_nodes(result).keys()) == ("block", {"quote", "lesson-counter"})


def test_gate_reports_accumulating_boot_counters_as_hazard(repo):
    repo.replace_text(SOUL_PATH, "    mem_forget(old_id);", "")
    result = repo.run_gate()
    assert_passes(result)
    assert "mem_boot_count_inc" in filter_findings(result, "store.counters_pile_up")[0].functions


@pytest.mark.parametrize(
    ("function", "day", "expected_outcome"),
    [(None, 9, "pass"), ("prune", 10, "pass"), ("prune", 11, "block"), ("x", 9, "block")],
)
def test_accept_entry_covers_its_function_through_expiry_date(function, day, expected_outcome):
    hazard = Finding("audit.unguarded", "Unguarded.", "Guard it.", hazard=True, functions=("prune",))
    check = build_check("audit", "clean", [Coverage.create_complete("soul", "sites", 1, "read")], [hazard], strict=True)
    entry = AcceptedFinding("audit.unguarded", "old", date(2030, 1, 10), function)
    assert apply_accept_entries(check, [entry], date(2030, 1, day), strict=True).outcome == expected_outcome


def test_audit_command_lists_sites_and_fails_only_when_strict(repo):
    repo.replace_text(SOUL_PATH, "counters = engram_find_by_label_json", "counters = engram_recall_json")
    default_run = repo.run_cli("audit")
    strict_run = repo.run_cli("audit", "--strict")
    assert (default_run.returncode, strict_run.returncode) == (0, 1)
    expected_site = "mem_boot_count_inc: engram_recall_json('soul:boot_count', limit 50) -> engram_forget: UNGUARDED"
    assert expected_site in default_run.stdout
    assert "audit.recall_feeds_delete" in default_run.stdout
