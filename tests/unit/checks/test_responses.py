"""Classification of HTTP responses."""

import pytest

from support.history_builder import make_exchange
from verify.checks.responses import ResponseClass, classify_response, is_acknowledged_write
from verify.contract.model import Route
from verify.datamodel.history import HttpExchange

OK = ResponseClass.OK
FAILED = ResponseClass.FAILED
INDETERMINATE = ResponseClass.INDETERMINATE


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, OK),
        ([], OK),
        ({"id": "a"}, OK),
        ({"ok": True}, OK),
        ({"status": "OK"}, OK),
        ({"ok": True, "error": None, "errors": []}, OK),
        ({"ok": True, "created": True, "updated": False}, OK),
        ({"created": False, "updated": True}, OK),
        ({"created": False, "id": "a"}, OK),
        ({"ok": True, "result": "failed exams are the user's topic"}, OK),
        ({"ok": False}, FAILED),
        ({"success": False}, FAILED),
        ({"ok": True, "error": "disk full"}, FAILED),
        ({"errors": ["too long"]}, FAILED),
        ({"status": "rejected"}, FAILED),
        ({"result": "not found"}, FAILED),
        ({"saved": False}, FAILED),
        ({"created": False, "updated": False}, FAILED),
        ({"ok": True, "saved": False}, INDETERMINATE),
        ({"status": "success", "stored": False}, INDETERMINATE),
        ({"created": True, "accepted": False}, INDETERMINATE),
    ],
    ids=str,
)
def test_classify_response_reads_json_body(body, expected):
    assert classify_response(make_exchange("POST /notes", body)) is expected


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, b"stored", OK),
        (200, b"noted", OK),
        (204, b"", OK),
        (299, b"", OK),
        (200, b"ERROR: disk full", FAILED),
        (200, b'"invalid id"', FAILED),
        (199, b"", FAILED),
        (300, b"", FAILED),
        (404, b"", FAILED),
        (500, b"ok", FAILED),
        (None, b"", INDETERMINATE),
    ],
)
def test_classify_response_reads_status_and_text_body(status, body, expected):
    assert classify_response(HttpExchange(Route("POST /notes"), status, body)) is expected


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("POST /notes", {"ok": True}, True),
        ("GET /notes", {"ok": True}, False),
        ("POST /notes", {"ok": False}, False),
        ("POST /notes", {"ok": True, "saved": False}, False),
    ],
)
def test_is_acknowledged_write_requires_write_method_and_ok_response(route, body, expected):
    assert is_acknowledged_write(make_exchange(route, body)) is expected
