"""The Markdown report, for a job summary or a pull request comment."""

from pathlib import PurePath

from verify.datamodel.result import Result
from verify.report import formatting
from verify.report.templating import render_template

MAX_REPORT_BYTES = 60_000  # a GitHub comment holds 65,536 characters, a job summary 1 MiB
_MAX_ITEM_COUNTS = (20, 10, 5, 2, 1)  # tried in order until the report fits


def render_result(result: Result, contract_directory: PurePath) -> str:
    groups = formatting.group_findings(result)
    for max_item_count in _MAX_ITEM_COUNTS:
        text = render_template("gate.md", result=result, groups=groups, max_item_count=max_item_count)
        if len(text.encode()) <= MAX_REPORT_BYTES:
            break
    return text
