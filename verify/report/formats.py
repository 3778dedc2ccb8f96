"""Dispatch to the report formats. Each is a module, imported on demand, that defines `render_result`."""

from collections.abc import Collection, Iterable
from importlib import import_module
from pathlib import PurePath

from verify.datamodel.result import Result
from verify.report.destination import ReportDestination, parse_report_option, prepare_destinations
from verify.report.json import load_report

__all__ = [
    "REPORT_FORMATS",
    "ReportDestination",
    "load_report",
    "parse_destination",
    "prepare_destinations",
    "render_report",
    "write_reports",
]

REPORT_FORMATS = ("json", "junit", "sarif", "markdown", "html")


def parse_destination(argument: str, formats: Collection[str] = REPORT_FORMATS) -> ReportDestination:
    """Parse the FORMAT=PATH of a `--report` option. A PATH of `-` is standard output."""
    return parse_report_option(argument, formats)


def render_report(result: Result, format: str, contract_directory: str | PurePath = "") -> str:
    text: str = import_module(f"verify.report.{format}").render_result(result, PurePath(contract_directory))
    return text


def write_reports(
    result: Result, destinations: Iterable[ReportDestination], contract_directory: str | PurePath = ""
) -> None:
    """Write `result` to each of `destinations`.

    `contract_directory` is relative to the repository root, for the formats that annotate source files.
    """
    for destination in destinations:
        destination.write_text(render_report(result, destination.format, contract_directory))
