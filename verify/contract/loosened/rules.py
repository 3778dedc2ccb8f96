"""Loosenings of forget rules.

A deletion is allowed if at least one rule matches the node and every matching rule's bounds hold. Adding a rule can
therefore tighten a contract, and removing one can loosen it.

A rule covers another if it certainly matches every node that the other matches. Two rules overlap if they may match
the same node. Coverage of globs is approximated conservatively, so an uncertain change is listed.
"""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from verify.contract.loosened.keys import redact_query_string
from verify.contract.model import ForgetRule
from verify.contract.values import parse_duration
from verify.runtime.nodes import BOOT_COUNTER_LABEL


def find_rule_loosenings(
    before: Sequence[ForgetRule], after: Sequence[ForgetRule], fallback: Sequence[ForgetRule] = ()
) -> Iterator[str]:
    """Yield the loosenings from `before` to `after`.

    `fallback` applies to the nodes that `after` does not match, as the contract's rules do within a step.
    """
    before = _exclude_boot_counter_rules(before)
    after = _exclude_boot_counter_rules(after)
    for request in dict.fromkeys(rule.request for rule in (*before, *after)):
        old_rules = [rule for rule in before if rule.request == request]
        new_rules = [rule for rule in after if rule.request == request]
        yield from _compare_rules(old_rules, new_rules, [*_find_concurrent_rules(after, request), *fallback])


def _exclude_boot_counter_rules(rules: Sequence[ForgetRule]) -> list[ForgetRule]:
    """Return the other `rules`: the boot counter has a fixed rule, regardless of the contract."""
    return [rule for rule in rules if rule.label != BOOT_COUNTER_LABEL]


def _find_concurrent_rules(rules: Sequence[ForgetRule], request: str | None) -> list[ForgetRule]:
    """Return the `rules` for another request glob, or for none, that may also apply while `request` is served."""
    if not request:
        return []
    return [rule for rule in rules if rule.request != request and _may_apply_during(rule, request)]


def _may_apply_during(rule: ForgetRule, request: str) -> bool:
    return not rule.request or _may_globs_overlap(" ".join(rule.request.split()), " ".join(request.split()))


def _compare_rules(
    before: Sequence[ForgetRule], after: Sequence[ForgetRule], fallback: Sequence[ForgetRule]
) -> Iterator[str]:
    """Yield the loosenings among rules that have the same `request`."""
    removed_rules = [rule for rule in before if not _is_rule_retained(rule, after)]
    widening_rules = [rule for rule in after if _allows_new_nodes(rule, before)]
    for new_rule in widening_rules:
        if predecessors := _find_overlapping_rules(new_rule, removed_rules):
            yield f"forget rule widened: {_format_rules(new_rule)} (was {_format_rules(predecessors[0])})"
        else:
            yield f"forget rule added: {_format_rules(new_rule)}"
    for old_rule in removed_rules:
        successors = _find_successors(old_rule, after, fallback)
        is_already_listed = not set(successors).isdisjoint(widening_rules)
        if not is_already_listed and not _are_bounds_enforced(old_rule, successors):
            yield _describe_loosened_bounds(old_rule, successors, [*before, *fallback])


def _is_rule_retained(old_rule: ForgetRule, new_rules: Sequence[ForgetRule]) -> bool:
    """Return whether one of `new_rules` matches the same nodes as `old_rule`, with bounds at least as strict."""
    return any(
        _covers_rule(old_rule, rule) and _covers_rule(rule, old_rule) and _are_bounds_enforced(old_rule, [rule])
        for rule in new_rules
    )


def _allows_new_nodes(new_rule: ForgetRule, old_rules: Sequence[ForgetRule]) -> bool:
    return _get_max_deletion_count(new_rule) > 0 and not any(_covers_rule(rule, new_rule) for rule in old_rules)


def _find_successors(
    old_rule: ForgetRule, new_rules: Sequence[ForgetRule], fallback: Sequence[ForgetRule]
) -> list[ForgetRule]:
    """Return the rules that apply to the nodes of `old_rule` after the change."""
    if successors := _find_overlapping_rules(old_rule, new_rules):
        return successors
    return _find_overlapping_rules(old_rule, fallback)


def _find_overlapping_rules(rule: ForgetRule, candidates: Sequence[ForgetRule]) -> list[ForgetRule]:
    return [candidate for candidate in candidates if _may_rules_overlap(rule, candidate)]


def _describe_loosened_bounds(
    old_rule: ForgetRule, successors: Sequence[ForgetRule], existing_rules: Sequence[ForgetRule]
) -> str:
    if added_rules := [rule for rule in successors if rule not in existing_rules]:
        return f"forget rule widened: {_format_rules(*added_rules)} (was {_format_rules(old_rule)})"
    return f"forget rule removed, leaving the looser {_format_rules(*successors)}: {_format_rules(old_rule)}"


def _format_rules(*rules: ForgetRule) -> str:
    return "; ".join(str(_redact_rule(rule)) for rule in rules)


def _redact_rule(rule: ForgetRule) -> ForgetRule:
    return replace(rule, request=redact_query_string(rule.request)) if rule.request else rule


def _are_bounds_enforced(old_rule: ForgetRule, successors: Sequence[ForgetRule]) -> bool:
    """Return whether `successors`, the rules that match the nodes of `old_rule`, enforce all of its bounds."""
    # One rule that covers all the nodes is enough to enforce a bound. Rules that match subsets must each enforce it.
    covering_rules = [rule for rule in successors if _covers_rule(rule, old_rule)]
    if covering_rules:
        successors = covering_rules
        max_deletion_count = min(map(_get_max_deletion_count, successors))
        quantifier = any
    else:
        max_deletion_count = sum(map(_get_max_deletion_count, successors))
        quantifier = all
    if max_deletion_count == 0:
        return True
    if old_rule.ids:
        max_deletion_count = min(max_deletion_count, len(old_rule.ids))
    return (
        max_deletion_count <= _get_max_deletion_count(old_rule)
        and quantifier(_get_min_age(rule) >= _get_min_age(old_rule) for rule in successors)
        and quantifier(_enforces_keep(rule, old_rule) for rule in successors)
    )


def _enforces_keep(new_rule: ForgetRule, old_rule: ForgetRule) -> bool:
    if not old_rule.keep:
        return True
    # The newest nodes of a superset need not include the newest nodes of `old_rule`.
    return _covers_rule(old_rule, new_rule) and (new_rule.keep or 0) >= old_rule.keep


def _get_max_deletion_count(rule: ForgetRule) -> float:
    max_count = math.inf if rule.max is None else rule.max
    return min(max_count, len(set(rule.ids))) if rule.ids else max_count


def _get_min_age(rule: ForgetRule) -> float:
    return parse_duration(rule.older_than or 0)


def _covers_rule(wider: ForgetRule, narrower: ForgetRule) -> bool:
    """Return whether `wider` certainly matches every node that `narrower` matches."""
    return (
        _covers_glob(wider.label, narrower.label)
        and wider.node_type in (None, narrower.node_type)
        and (not wider.ids or (bool(narrower.ids) and set(narrower.ids) <= set(wider.ids)))
    )


def _covers_glob(wider: str | None, narrower: str | None) -> bool:
    if wider in (None, "*", narrower):
        return True
    if wider is None or narrower is None or "[" in narrower:
        return False
    # Only `*` certainly matches whatever a wildcard of `narrower` matches.
    is_comparable = set(narrower).isdisjoint("*?") or set(wider).isdisjoint("?[")
    return is_comparable and fnmatchcase(narrower, wider)


def _may_rules_overlap(first: ForgetRule, second: ForgetRule) -> bool:
    """Return whether both rules may match one node.

    Rules with no selector key in common, such as one by label and one by type, are assumed to match different nodes.
    """
    overlaps_by_key = []
    if first.label and second.label:
        overlaps_by_key.append(_may_globs_overlap(first.label, second.label))
    if first.node_type and second.node_type:
        overlaps_by_key.append(first.node_type == second.node_type)
    if first.ids and second.ids:
        overlaps_by_key.append(not set(first.ids).isdisjoint(second.ids))
    if overlaps_by_key:
        return all(overlaps_by_key)
    return _covers_rule(first, second) or _covers_rule(second, first)


def _may_globs_overlap(first: str, second: str) -> bool:
    first_prefix = _get_literal_prefix(first)
    second_prefix = _get_literal_prefix(second)
    if first == first_prefix or second == second_prefix:
        return fnmatchcase(first, second) or fnmatchcase(second, first)
    return first_prefix.startswith(second_prefix) or second_prefix.startswith(first_prefix)


def _get_literal_prefix(glob: str) -> str:
    return glob.replace("?", "*").replace("[", "*").partition("*")[0]
