"""Report which answers of the gold set are among the lost memories."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import cache

from msgspec.structs import replace

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext
from verify.contract.gold import GoldQuery
from verify.datamodel.case import Case
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding

_MAX_LISTED_QUERY_COUNT = 10


def add_lost_gold_answers(check: Check, queries: Sequence[GoldQuery], case: Case | None = None) -> Check:
    """Return `check` with a finding that lists the affected `queries`.

    The finding only explains losses that already block, so it never changes the outcome. `case` is the one that
    produced `check`; it tells which changed nodes lost their content. Without it, only deleted nodes count.
    """
    query_ids_by_node = _index_queries_by_node(queries)
    get_overwritten_ids = cache(lambda: _find_overwritten_ids(case) if case else set())
    lost_ids: set[str] = set()
    boot_names: list[str] = []
    for finding in check.findings:
        if node_ids := _collect_destroyed_ids(finding, query_ids_by_node, get_overwritten_ids):
            lost_ids |= node_ids
            boot_names += finding.boots
    if not lost_ids:
        return check
    affected_ids = [query.id for query in queries if not lost_ids.isdisjoint(query.relevant)]
    query_count = format_count(len(queries), "gold query", "gold queries")
    gold_finding = Finding(
        FindingCode.FORGET_GOLD_ANSWERS,
        f"The losses include answers to {len(affected_ids):,} of {query_count}: "
        f"{format_list(affected_ids, _MAX_LISTED_QUERY_COUNT)}.",
        "Stop the loss before measuring retrieval: these queries would be scored against a damaged store.",
        boots=tuple(dict.fromkeys(boot_names)),
        names=tuple(
            f"{node_id} ({', '.join(query_ids)})"
            for node_id, query_ids in query_ids_by_node.items()
            if node_id in lost_ids
        ),
    )
    return replace(check, findings=(*check.findings, gold_finding))


def _index_queries_by_node(queries: Sequence[GoldQuery]) -> dict[str, list[str]]:
    query_ids_by_node = defaultdict(list)
    for query in queries:
        for node_id in query.relevant:
            query_ids_by_node[node_id].append(query.id)
    return query_ids_by_node


def _collect_destroyed_ids(
    finding: Finding, gold_ids: Container[str], get_overwritten_ids: Callable[[], set[str]]
) -> set[str]:
    """Return those of `gold_ids` whose content is lost, if `finding` blocks."""
    if not finding.is_decisive(strict=False) or finding.outcome != "block":
        return set()
    destroyed_ids = set()
    for loss in finding.nodes:
        if loss.id not in gold_ids:
            continue
        if loss.kind == "deleted" or (loss.kind == "changed" and loss.id in get_overwritten_ids()):
            destroyed_ids.add(loss.id)
    return destroyed_ids


def _find_overwritten_ids(case: Case) -> set[str]:
    """Return the ids of the nodes whose `content` field changed in `case`. This evaluates every boot, so it is slow."""
    overwritten_ids = set()
    for evaluated_boot in CheckContext(case).boots:
        for evaluation in evaluated_boot.evaluations:
            change = evaluation.loss.change
            if change and change.kind == "changed" and any(field.name == "content" for field in change.fields):
                overwritten_ids.add(evaluation.loss.id)
    return overwritten_ids
