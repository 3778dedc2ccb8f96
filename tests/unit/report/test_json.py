import json

import jsonschema
import pytest

from support import report_samples
from support.paths import REPOSITORY_ROOT
from verify.base.errors import InputError
from verify.report.formats import load_report, render_report
from verify.report.json import build_report_schema, format_safe_json

PUBLISHED_SCHEMA = json.loads((REPOSITORY_ROOT / "docs" / "report.schema.json").read_text())
RESULTS = [
    report_samples.make_result(),
    report_samples.make_result(report_samples.make_forget_finding(9)),
    report_samples.make_result(report_samples.make_inconclusive_finding()),
    report_samples.make_hostile_result(),
]


def test_build_report_schema_matches_published_schema():
    assert json.loads(format_safe_json(build_report_schema())) == PUBLISHED_SCHEMA, (
        "run: python -m verify.report.json > docs/report.schema.json"
    )


@pytest.mark.parametrize("result", RESULTS)
def test_json_report_validates_and_round_trips(result, tmp_path):
    text = render_report(result, "json")
    jsonschema.validate(json.loads(text), PUBLISHED_SCHEMA)
    (tmp_path / "report").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_report(tmp_path / "report") == result.attach_seal()


def test_report_schema_requires_format_version():
    document = json.loads(render_report(report_samples.make_result(), "json"))
    del document["format"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, PUBLISHED_SCHEMA)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"format": 1', '"format": 2', "format is 2"),
        ('"format": 1,', "", "format is None"),
        ('"smoke": true', '"smoke": false', "seal"),
        ('"smoke": true', '"smoke": true, "approved": true', "seal"),
        ('"verdict": "block"', '"verdict": "pass"', "must follow from the checks"),
        ('"checks": [', '"checks": ', "not a gate report"),
        ('"smoke": true', '"smoke": ' + "[" * 100_000, "not a gate report"),
    ],
    ids=lambda value: value[:20],
)
def test_load_report_rejects_altered_report(tmp_path, old, new, expected_message):
    path = tmp_path / "report.json"
    result = report_samples.make_result(report_samples.make_forget_finding(1), smoke=True)
    path.write_text(render_report(result, "json").replace(old, new))
    with pytest.raises(InputError, match=f"report.json: .*{expected_message}"):
        load_report(path)
