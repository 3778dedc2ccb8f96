import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import report_samples
from support.paths import TESTS_DIRECTORY
from verify.base.errors import InputError
from verify.report.formats import (
    REPORT_FORMATS,
    ReportDestination,
    load_report,
    parse_destination,
    prepare_destinations,
    render_report,
    write_reports,
)

REPORT_SCRIPT = """
import sys
from support import report_samples
from verify.report import formats, progress, terminal
destinations = [formats.parse_destination(sys.argv[1])]
formats.prepare_destinations(destinations)
with progress.show_progress() as set_step:
    set_step("building")
print("before")
formats.write_reports(report_samples.make_result(), destinations)
terminal.print_result(report_samples.make_result())
assert not {"rich", "jinja2", "xml"} & set(sys.modules)
"""


def write_sample_report(path, format="json"):
    destinations = [ReportDestination(format, path)]
    prepare_destinations(destinations)
    write_reports(report_samples.make_result(), destinations)


def test_parse_destination_accepts_spaces_and_equals_signs():
    assert parse_destination("html=my reports/a=b.html") == ReportDestination("html", Path("my reports/a=b.html"))


@pytest.mark.parametrize("argument", ["", "json", "json=", "=x", "out.json", "sarif=x"])
def test_parse_destination_error_lists_supported_formats(argument):
    with pytest.raises(InputError, match=r"one of json, html$"):
        parse_destination(argument, formats=("json", "html"))


def test_write_reports_writes_every_format_and_no_other_file(tmp_path):
    directory = tmp_path / "new" / "rapports é"
    destinations = [ReportDestination(name, directory / name) for name in REPORT_FORMATS]
    prepare_destinations(destinations)
    assert not list(directory.iterdir())
    write_reports(report_samples.make_result(), destinations)
    written_reports = {path.name: path.read_text("utf-8") for path in directory.iterdir()}
    assert written_reports == {name: render_report(report_samples.make_result(), name) for name in REPORT_FORMATS}


def test_prepare_destinations_removes_earlier_report(tmp_path):
    write_sample_report(tmp_path / "report.json")
    prepare_destinations([ReportDestination("json", tmp_path / "report.json")])
    assert not list(tmp_path.iterdir())


def test_write_reports_preserves_symlink(tmp_path):
    link = tmp_path / "link"
    target = tmp_path / "target"
    target.write_text("earlier")
    link.symlink_to("target")
    prepare_destinations([ReportDestination("json", link)])
    assert not target.exists()
    write_sample_report(link)
    assert link.is_symlink()
    assert load_report(target).verdict == "pass"


@pytest.mark.parametrize("name", [".", "file/report.json", "loop/report.json", "x" * 300])
def test_prepare_destinations_names_invalid_path(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match=re.escape(str(tmp_path / name))):
        prepare_destinations([ReportDestination("json", tmp_path / name)])
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_prepare_destinations_rejects_read_only_directory(tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    with pytest.raises(InputError, match="Permission denied"):
        prepare_destinations([ReportDestination("json", tmp_path / "locked" / "report.json")])


def test_prepare_destinations_rejects_input_or_duplicate_path(tmp_path):
    snapshot = tmp_path / "snapshot.json"
    alias = tmp_path / "alias"
    snapshot.write_text("memories")
    alias.symlink_to(snapshot)
    with pytest.raises(InputError, match="this run reads it"):
        prepare_destinations([ReportDestination("json", alias)], inputs=[snapshot])
    with pytest.raises(InputError, match="share one file"):
        prepare_destinations([ReportDestination("json", alias), ReportDestination("html", snapshot)])
    assert snapshot.read_text() == "memories"


def test_write_reports_appends_to_job_summary(tmp_path, monkeypatch):
    summary = tmp_path / "summary"
    summary.write_text("Earlier in this step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    write_sample_report(summary, "markdown")
    assert summary.read_text().startswith("Earlier in this step\n## GATE PASS\n")


def test_write_reports_writes_to_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as pipe:
        write_sample_report(Path(f"/dev/fd/{write_descriptor}"), "sarif")
        os.close(write_descriptor)
        assert json.load(pipe)["version"] == "2.1.0"


@pytest.mark.parametrize("path", ["-", "/dev/stdout"])
def test_write_reports_preserves_order_on_redirected_stdout_without_slow_imports(tmp_path, path):
    log = tmp_path / "log"
    with log.open("w") as log_file:
        subprocess.run(
            [sys.executable, "-c", REPORT_SCRIPT, f"json={path}"],
            stdout=log_file,
            cwd=TESTS_DIRECTORY,
            check=True,
            timeout=60,
        )
    assert log.read_text().startswith("before\n" + render_report(report_samples.make_result(), "json"))
    assert log.read_text().endswith("GATE PASS\n")
