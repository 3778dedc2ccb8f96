"""Remove stale reports when a run fails, so that an earlier run's report is not mistaken for this run's.

Without a contract the input files are unknown, so a file is removed only if it starts like one of this tool's reports.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from verify.base.errors import InputError
from verify.report.formats import REPORT_FORMATS, parse_destination, prepare_destinations

_HEADER_BYTES = 4096  # every report format can be recognized from this prefix
_REPORT_HEADER = re.compile(
    rb"""\{\s*"format":\s*\d+,\s*"(verdict|lost|kind)":
    | \S+\ Q0\ \S+\ 1\ \d+\ soul\n
    | \{.*"driver":\s*\{\s*"name":\s*"verify-soul-contract"
    | (<\?xml[^>]*>\s*)?<testsuites\ [^>]*name="verify-soul-contract"
    | \s*\#\#\ (GATE\ (PASS|BLOCK|INCONCLUSIVE)|Ablation:\ `)
    | <!doctype\ html>.*<title>(GATE\ (PASS|BLOCK|INCONCLUSIVE)|Ablation:)""",
    re.VERBOSE | re.DOTALL,
)


@contextmanager
def remove_stale_reports_on_error(reports: Iterable[str], preserved_paths: Sequence[Path] = ()) -> Iterator[None]:
    """Remove the earlier reports at the destinations `reports` if the body raises.

    `reports` holds the FORMAT=PATH of each `--report`. `preserved_paths` are earlier reports that this run reads.
    """
    try:
        yield
    except BaseException:
        for report in reports:
            with suppress(InputError, OSError):
                _remove_stale_report(report, preserved_paths)
        raise


def _remove_stale_report(report: str, preserved_paths: Sequence[Path]) -> None:
    destination = parse_destination(report, (*REPORT_FORMATS, "trec"))
    if destination.path.is_file():
        with destination.path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if _REPORT_HEADER.match(header):
            prepare_destinations([destination], preserved_paths)
