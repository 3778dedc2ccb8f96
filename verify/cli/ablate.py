import json
from pathlib import Path
from typing import Any

import click

from verify.cli.recall import add_boot_options, create_report_option, guard_measurement, print_summary_lines
from verify.contract.load import load_contract
from verify.datamodel.result import EXIT_CODES
from verify.gate.options import GateOptions
from verify.report.cleanup import remove_stale_reports_on_error
from verify.report.formats import ReportDestination, parse_destination, prepare_destinations
lazy from verify.evaluation.ablate import find_scorer_files, merge_ablation_results, run_ablation_plan
lazy from verify.evaluation.plan import AblationPlan, load_plan
lazy from verify.evaluation.rendering import render_ablation
lazy from verify.evaluation.results import AblationResults, render_results
lazy from verify.evaluation.terminal import format_ablation_lines
lazy from verify.gate.outputs import list_input_files

_FORMATS = ("json", "markdown", "html")


@click.command("ablate")
@click.argument("plan_file", metavar="PLAN", type=click.Path(path_type=Path))
@click.argument("parts", metavar="[PART]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--only", multiple=True, metavar="ID", help="Run just this condition. May be repeated.")
@click.option(
    "--merge", "should_merge", is_flag=True, help="Run nothing: join the PARTs, the JSON reports of --only runs."
)
@click.option(
    "--list", "should_list", is_flag=True, help="Run nothing: print the conditions' ids as JSON, for a CI matrix."
)
@click.option("--jobs", type=click.IntRange(1, 256), metavar="N", help="Boots at once. Default: one a core, up to 12.")
@create_report_option(_FORMATS)
@add_boot_options
@click.pass_obj
def command(
    contract_file: Path,
    /,
    plan_file: Path,
    parts: tuple[Path, ...],
    only: tuple[str, ...],
    should_merge: bool,
    should_list: bool,
    jobs: int | None,
    reports: tuple[str, ...],
    record: bool,
    **option_values: Any,
) -> int:
    """Run a plan of conditions that each change one thing, and compare each with A0."""
    if should_merge != bool(parts) or sum((should_merge, should_list, bool(only))) > 1:
        raise click.UsageError("give at most one of --only ID, --list and --merge PART...")
    with remove_stale_reports_on_error(reports, preserved_paths=parts):
        destinations = [parse_destination(report, _FORMATS) for report in reports]
        plan = load_plan(plan_file)
        if should_list:
            click.echo(json.dumps([condition.id for condition in plan.document.condition]))
            return 0
        inputs = [plan_file, *parts, *_list_plan_inputs(plan, plan_file.parent)]
        contract = load_contract(contract_file)
        options = GateOptions(**option_values)
        prepare_destinations(destinations, [*inputs, *list_input_files(contract, options.snapshots)])
    if should_merge:
        results = merge_ablation_results(plan, parts)
    else:
        with guard_measurement() as report_progress:
            results = run_ablation_plan(
                contract, plan, options, condition_ids=only, record=record, job_count=jobs, progress=report_progress
            )
    _write_results(results, destinations)
    print_summary_lines(format_ablation_lines(results), destinations)
    return EXIT_CODES["pass" if results.is_complete else "inconclusive"]


def _list_plan_inputs(plan: AblationPlan, plan_directory: Path) -> list[Path]:
    patch_files = [plan_directory / condition.patch for condition in plan.document.condition if condition.patch]
    return [*patch_files, *(file for _, file in find_scorer_files(plan))]


def _write_results(results: AblationResults, destinations: list[ReportDestination]) -> None:
    for destination in destinations:
        if destination.format == "json":
            destination.write_text(render_results(results))
        else:
            destination.write_text(render_ablation(results, destination.format))
