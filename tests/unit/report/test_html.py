import hashlib
import json
import os
import re
import shutil
import subprocess
from base64 import b64encode
from html.parser import HTMLParser

import pytest

from support import report_samples
from verify.base.text import escape_for_terminal
from verify.report.formats import render_report

BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
DRIVER_SCRIPT = """
addEventListener("load", () => {
  const list = document.getElementById("loss-list");
  const input = list.querySelector("input");
  const states = [];
  const recordState = () => states.push([
    [...list.querySelectorAll(".item")].filter((row) => row.offsetParent).length,
    list.querySelector("output").textContent,
  ]);
  const typeQuery = (text) => { input.value = text; input.dispatchEvent(new Event("input")); recordState(); };
  recordState();
  list.querySelector(".more").click(); recordState();
  typeQuery("VALUE:honesty canary");
  typeQuery("no such memory");
  document.querySelector('#finding-list a[data-query="#2"]').click(); recordState();
  document.title = JSON.stringify(states);
});
"""


class ParsedPage(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags = []
        self.text = []
        self.feed(render_report(result, "html"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text.append(data)


def test_html_report_escapes_hostile_text():
    page = ParsedPage(report_samples.make_hostile_result())
    assert page.tags == ParsedPage(report_samples.make_hostile_result("two\nlines")).tags
    assert escape_for_terminal(report_samples.HOSTILE_TEXT) in page.text


def list_attributes(result):
    return [pair for _, pairs in ParsedPage(result).tags for pair in pairs]


def test_html_report_loads_no_resource_and_has_no_broken_link():
    attributes = list_attributes(report_samples.make_hostile_result())
    anchors = {f"#{value}" for name, value in attributes if name == "id"}
    assert {value for name, value in attributes if name in ("href", "src")} <= anchors


def test_html_report_has_strict_content_security_policy():
    attributes = list_attributes(report_samples.make_hostile_result())
    (policy,) = (value for name, value in attributes if name == "content" and "-src" in value)
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy


def test_html_report_lists_every_lost_memory():
    text = render_report(report_samples.make_many_findings_result(), "html")
    assert "8,572 memories deleted, and 1,428 canaries" in text
    assert len(set(re.findall(r"<code>([0-9a-f-]{36})</code>", text))) == 10_001  # with the boot counter


def test_html_report_shows_witnesses_of_each_deletion():
    result = report_samples.make_result(
        report_samples.make_forget_finding(0, nodes=(report_samples.make_loss(1, witnesses=("tap", "disk")),))
    )
    witness_cells = re.findall(r'class="witness[^"]*">(\w*)', render_report(result, "html"))
    assert witness_cells[:8] == ["log", "tap", "memory", "disk", "", "saw", "", "saw"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_html_report_filter_works_in_browser_under_content_security_policy(tmp_path):
    page = render_report(
        report_samples.make_result(
            report_samples.make_forget_finding(60), report_samples.make_forget_finding(3, first_number=60)
        ),
        "html",
    )
    driver_hash = b64encode(hashlib.sha256(DRIVER_SCRIPT.encode()).digest()).decode()
    page = page.replace("script-src", f"script-src 'sha256-{driver_hash}'")
    (tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{DRIVER_SCRIPT}</script></body>"), "utf-8")
    command = ["chromium", *BROWSER_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    assert json.loads(re.search(b"<title>(.*)</title>", process.stdout)[1]) == [
        [25, "63 in all, first 25 shown"],
        [63, "63 in all"],
        [3, "3 of 63 match"],
        [0, "0 of 63 match"],
        [3, "3 of 63 match"],
    ]
