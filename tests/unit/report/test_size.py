"""The reports of a mass loss stay small enough to open, and still list every lost memory."""

import json

from msgspec.structs import replace

from support import report_samples
from verify.datamodel.compaction import compact_result
from verify.datamodel.result import Deletion
from verify.report.formats import render_report


def make_repeated_loss_result(losses):
    """Return a result with 40 boots that each lose `losses`, and delete 500 more nodes under a rule."""
    allowed_deletions = tuple(Deletion(report_samples.make_loss(-number), "a rule") for number in range(1, 501))
    deletions = (*(Deletion(loss, None) for loss in losses), *allowed_deletions)
    boots = tuple(
        replace(report_samples.make_result().boots[0], name=f"boot {index}", deletions=deletions) for index in range(40)
    )
    findings = tuple(report_samples.make_forget_finding(0, nodes=losses, boots=(boot.name,)) for boot in boots)
    check = replace(report_samples.make_result(report_samples.make_forget_finding(1)).checks[6], findings=findings)
    return report_samples.make_result(checks=(check,), boots=boots)


def test_compact_result_bounds_report_size_for_losses_repeated_across_boots():
    losses = tuple(
        report_samples.make_loss(number, stack=tuple(f"function_number_{index}" for index in range(6)))
        for number in range(20_000)
    )
    result = compact_result(make_repeated_loss_result(losses))

    html_text = render_report(result, "html")
    json_text = render_report(result, "json")
    assert len(html_text.encode()) <= 5_000_000
    assert len(json_text) <= 15_000_000
    report = json.loads(json_text)
    assert [node["id"] for node in report["checks"][0]["findings"][0]["nodes"]] == [loss.id for loss in losses]
    assert {finding.node_count for finding in result.findings} == {20_000}
    assert {len(boot.deletions) + boot.allowed_omitted + boot.deletions_elsewhere for boot in result.boots} == {20_500}
    assert html_text.count("20,500 deletions seen") == 40
    assert {loss.id for loss in losses} <= {part.partition("<")[0] for part in html_text.split("<code>")}


def test_compact_result_leaves_small_result_unchanged():
    result = report_samples.make_result(
        report_samples.make_forget_finding(234), report_samples.make_forget_finding(200, code="forget.keep")
    )
    assert compact_result(result) == result


def test_compact_result_keeps_loss_in_boot_when_no_finding_lists_it():
    deletions = tuple(Deletion(report_samples.make_loss(number), None) for number in range(3000))
    result = report_samples.make_result(
        boots=(replace(report_samples.make_result().boots[0], deletions=deletions),) * 2
    )
    first_boot, second_boot = compact_result(result).boots
    assert (first_boot.deletions, second_boot.deletions_elsewhere) == (deletions, 2500)
