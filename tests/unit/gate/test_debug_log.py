"""The output of VERIFY_SOUL_DEBUG=1."""

import pytest
from msgspec.structs import replace

from support.history_builder import HistoryBuilder, make_case
from verify.checks.checker import CheckerResult, check_case
from verify.checks.durability.observed_losses import LossKey
from verify.checks.suppressions import Suppression, SuppressionReason
from verify.gate.debug_log import print_debug_log


@pytest.fixture
def enable_debug(monkeypatch):
    monkeypatch.setenv("VERIFY_SOUL_DEBUG", "1")


def check_unsaved_node():
    builder = HistoryBuilder().start_boot().create_node("unsaved", content="Private text.").restart().stop_boot()
    return check_case(make_case(builder))


def test_print_debug_log_names_record_boot_and_reason_without_content(enable_debug, capsys):
    print_debug_log(check_unsaved_node())
    expected = "suppressed the deletion of node unsaved in ordinary trial, boot 2: never_persisted\n"
    assert capsys.readouterr() == ("", expected)


def test_print_debug_log_prints_nothing_by_default(monkeypatch, capsys):
    monkeypatch.delenv("VERIFY_SOUL_DEBUG", raising=False)
    print_debug_log(replace(check_unsaved_node(), internal_errors=(RuntimeError("failed"),)))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("key", "description"),
    [
        (LossKey("changed", "a", field="content"), "a change to node a (field content)"),
        (LossKey("edge", "a", "b"), "a change to edge a -> b"),
        (LossKey("table", "", field="layers"), "a change to the top-level values (field layers)"),
    ],
)
def test_print_debug_log_describes_each_record_kind(key, description, enable_debug, capsys):
    print_debug_log(CheckerResult((), suppressions=(Suppression("boot 1", key, SuppressionReason.NEVER_PERSISTED),)))
    assert capsys.readouterr().err == f"suppressed {description} in boot 1: never_persisted\n"


def test_print_debug_log_escapes_control_characters(enable_debug, capsys):
    suppression = Suppression("boot 1", LossKey("deleted", "a\x1b[2J"), SuppressionReason.NEVER_PERSISTED)
    print_debug_log(CheckerResult((), suppressions=(suppression,)))
    output = capsys.readouterr().err
    assert "never_persisted" in output
    assert "\x1b" not in output


def test_print_debug_log_prints_internal_errors(enable_debug, capsys, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")
    print_debug_log(CheckerResult((), internal_errors=(RuntimeError("finder failed"),)))
    assert "RuntimeError: finder failed" in capsys.readouterr().err
