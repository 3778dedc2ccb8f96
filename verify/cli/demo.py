import tempfile
from pathlib import Path

import click

from verify.datamodel.result import EXIT_CODES
from verify.gate.options import GateOptions
from verify.gate.pipeline import run_gate
from verify.onboard.demo import create_example_repository
from verify.report.progress import show_progress
from verify.report.terminal import print_result

_TITLES = ("The example soul on its pinned runtime", "The same soul, after a one-line change to the runtime's search")


@click.command("demo")
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path, file_okay=False))
def command(directory: Path | None) -> int:
    """Gate the shipped example, then the same soul on a faulty runtime.

    With DIR, both repositories stay in DIR/healthy and DIR/faulty.
    """
    verdicts: list[str] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent_directory = directory or Path(temporary_directory)
        contracts = [
            create_example_repository(parent_directory / "healthy"),
            create_example_repository(parent_directory / "faulty", faulty=True),
        ]
        for title, contract in zip(_TITLES, contracts, strict=True):
            click.echo(f"\n== {title} ==" if verdicts else f"== {title} ==")
            with show_progress() as report_progress:
                result = run_gate(contract, GateOptions(), report_progress)
            print_result(result)
            verdicts.append(result.verdict)
    if verdicts == ["pass", "block"]:
        return EXIT_CODES["pass"]
    return EXIT_CODES["inconclusive" if "inconclusive" in verdicts else "block"]
