"""Check that each text in a step's `stores` is in memory, complete, if the request was acknowledged.

A soul may queue a write, so any later dump may hold the text. The durability model checks that it is then kept.
"""

from collections.abc import Iterator, Sequence

from verify.checks.context import CheckContext
from verify.checks.responses import is_acknowledged_write
from verify.checks.violations import Violation
from verify.contract.model import Step
from verify.datamodel.events import NodeCreated
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, History, Interval, SentRequest
from verify.datamodel.result import Finding
from verify.store.snapshot import Store
from verify.store.text_search import has_stored_text

_REMEDY = (
    "Store the complete text, whatever it contains and even if it resembles an earlier one, or refuse the request."
)


def find_stored_text_violations(context: CheckContext) -> Iterator[Violation]:
    for history in sorted(context.case.histories, key=lambda history: len(history.trial.actions)):
        if context.has_run_normally(history):
            yield from _find_lost_texts(context, history)


def _find_lost_texts(context: CheckContext, history: History) -> Iterator[Violation]:
    boot_intervals = [(boot, interval) for boot in history.boots for interval in boot.intervals]
    for index, (boot, interval) in enumerate(boot_intervals):
        if not interval.memory_dump:
            continue
        for request in interval.sent_requests:
            texts = _get_required_texts(request)
            if texts and _is_any_text_missing(texts, _list_stores(history, boot_intervals[index:])):
                yield Violation(history.trial.purpose, "write_lost", _build_finding(context, boot, interval, request))


def _get_required_texts(request: SentRequest) -> Sequence[str]:
    step = request.exchange.route
    if isinstance(step, Step) and step.stores and is_acknowledged_write(request.exchange):
        return step.stores
    return ()


def _list_stores(history: History, boot_intervals: Sequence[tuple[Boot, Interval]]) -> list[Store]:
    """Return the memory dumps of `boot_intervals`, and the engram server's store after each boot of `history`."""
    dumps = (interval.memory_dump for _, interval in boot_intervals)
    stores = [dump.store for dump in dumps if dump and dump.store]
    stores += [boot.engram_usage.final_store for boot in history.boots if boot.engram_usage]
    return stores


def _is_any_text_missing(texts: Sequence[str], stores: Sequence[Store]) -> bool:
    if not stores:
        return False
    return not all(any(has_stored_text(store, text) for store in stores) for text in texts)


def _build_finding(context: CheckContext, boot: Boot, interval: Interval, request: SentRequest) -> Finding:
    route = context.redactor.redact_route(request.declared_route.request)
    return Finding(
        FindingCode.STORE_TEXT_LOST,
        f"{route} acknowledged a text, and did not store all of it.",
        _REMEDY,
        boots=(boot.name,),
        functions=next((event.stack for event in interval.events if isinstance(event, NodeCreated)), ()),
        names=(route,),
    )
