"""The code, the message and the remedy for a group of losses that have one cause."""

import json
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import ne

from msgspec import Struct

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.durability.forget_rules import Bound, BoundViolation, RuleEvaluation
from verify.checks.durability.observed_losses import ObservedLoss
from verify.contract.model import BOOT_COUNTER_RULE
from verify.datamodel.events import NodeCreated
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding, Search
from verify.runtime.nodes import BOOT_COUNTER_LABEL, CATEGORY_KEYS, get_field_text
from verify.store.compare import FieldChange

_EXACT_MATCH_REMEDY = (
    "Delete only a node whose label was compared for equality; a search also returns what is merely similar."
)
_CONTENT_REMEDY = (
    "Keep the original, and write a new node. If the soul rewrote nothing, check that the runtime copies each text "
    "out of the request's arena, and loads and saves it whole."
)
_NOT_LOADED_REMEDY = (
    "The store was not loaded. Check {store} in [boot.env] or [store] path, and that the runtime's parser accepts the "
    "snapshot's layout and values, such as NaN."
)
_CODE_BY_BOUND = frozendict(
    {
        Bound.MAX: FindingCode.FORGET_MAX,
        Bound.KEEP: FindingCode.FORGET_KEEP,
        Bound.OLDER_THAN: FindingCode.FORGET_OLDER_THAN,
    }
)
_CODE_BY_LOSS_KIND = frozendict(
    table=FindingCode.STORE_TABLE_LOST, edge=FindingCode.STORE_EDGE_LOST, changed=FindingCode.STORE_CHANGED
)
_MAX_SHOWN_NUMBER_COUNT = 3
_MAX_SHOWN_TEXT_LENGTH = 40
_MAX_SHOWN_FRAME_COUNT = 4
# Losing this share of a store of at least this size suggests that it was never loaded.
_EMPTIED_SHARE = 0.9
_MIN_EMPTIED_NODE_COUNT = 11


class LossGroup(Struct, frozen=True):
    worst_boot: EvaluatedBoot
    worst_boot_losses: Sequence[ObservedLoss]
    all_losses: Sequence[ObservedLoss]
    example: RuleEvaluation  # one whose caller is known, if any is


def get_loss_code(evaluation: RuleEvaluation) -> FindingCode:
    loss = evaluation.loss
    if loss.acknowledged_request:
        return FindingCode.STORE_WRITE_LOST
    if loss.is_lost_on_restart:
        return FindingCode.STORE_NODE_LOST
    if evaluation.violated_rule == BOOT_COUNTER_RULE:
        return FindingCode.FORGET_BOOT_COUNT
    if evaluation.bound_violations:
        return _CODE_BY_BOUND[evaluation.bound_violations[0].bound]
    if loss.has_delete_call:
        return FindingCode.FORGET_UNEXPECTED
    return _CODE_BY_LOSS_KIND.get(loss.kind, FindingCode.STORE_NODE_LOST)


def describe_losses(context: CheckContext, group: LossGroup) -> Finding:
    return _LossDescriber(context, group).build_finding()


class _LossDescriber:
    def __init__(self, context: CheckContext, group: LossGroup) -> None:
        self._context = context
        self._group = group
        self._loss = group.example.loss
        self._losses = [*group.worst_boot_losses, *group.all_losses]
        self._search = _find_source_search(context, self._losses)
        fields = [field for loss in group.all_losses for field in loss.fields]
        self._field_names = tuple(dict.fromkeys(field.name for field in fields))
        self._field_changes = format_field_changes(context, fields)
        snapshot_file = group.worst_boot.initial_state.snapshot_file
        self._location = f" in {snapshot_file}" if snapshot_file else ""
        self._caller = format_call_stack(self._loss.stack)
        self._verb = "deleted" if self._loss.kind == "deleted" else "changed"

    def build_finding(self) -> Finding:
        example = self._group.example
        names: tuple[str, ...] = ()
        if request := self._loss.acknowledged_request:
            names = (self._context.redactor.redact_route(request.request),)
            message, remedy = self._describe_lost_write(names[0])
        elif self._loss.is_lost_on_restart:
            message = f"{self._format_memories()} that the soul had saved went missing without a forget call."
            remedy = "Look for a load that skips nodes, or a save of an older state."
        else:
            if example.bound_violations:
                message, remedy = self._describe_bound_violation(example.bound_violations[0])
            elif self._loss.kind == "deleted":
                message, remedy = self._describe_deletion()
            else:
                names = self._field_names
                message, remedy = self._describe_change()
            message += self._format_trigger()
        return Finding(get_loss_code(example), message, remedy, names=names, search=self._search)

    def _describe_lost_write(self, route: str) -> tuple[str, str]:
        message = f"{route} was acknowledged, and after a restart what it wrote is gone{self._format_suffix()}."
        return message, "Save before answering, and check that the save succeeded."

    def _describe_bound_violation(self, violation: BoundViolation) -> tuple[str, str]:
        rule = violation.group.rule
        lost_count = len(self._group.worst_boot_losses)
        if rule == BOOT_COUNTER_RULE:
            count_text = str(violation.deleted_count)
            if lost_count < violation.deleted_count:
                count_text = f"{lost_count} of {count_text}"
            message = (
                f"{self._caller} {self._verb} {count_text} nodes labelled {BOOT_COUNTER_LABEL} in one boot"
                f"{self._location}, and may replace only one."
            )
            return message, "Keep one counter in the store, and replace only that one."
        match violation.bound:
            case Bound.MAX:
                comparison = f"which makes {violation.deleted_count:,} where at most {rule.max} is allowed"
            case Bound.KEEP:
                comparison = f"among the {rule.keep} newest, which must stay"
            case Bound.OLDER_THAN:
                comparison = f"younger than {rule.older_than}"
        declared_rule = self._group.worst_boot.format_declared_rule(rule)
        message = (
            f"{self._caller} {self._verb} {self._format_memories()}{self._location}, {comparison}; "
            f"the rule has {declared_rule}."
        )
        if self._loss.kind == "deleted":
            return message, "Fix the soul, or change the rule if this is meant."
        return message, _get_field_remedy(self._field_names)

    def _describe_change(self) -> tuple[str, str]:
        if self._loss.kind == "edge":
            edges = format_count(len(self._group.worst_boot_losses), "edge")
            message = (
                f"{edges} between surviving memories{self._location} went missing or changed{self._format_suffix()}."
            )
            return message, "Make the runtime load, keep and save every edge whole."
        if self._loss.kind == "table":
            message = f"Top-level values of the store{self._location} did not survive: {self._field_changes}."
        else:
            message = f"{self._format_memories()}{self._location} did not survive whole: {self._field_changes}."
        return message, _get_field_remedy(self._field_names)

    def _describe_deletion(self) -> tuple[str, str]:
        memories = f"{self._format_memories()}{self._location}"
        if self._loss.has_delete_call:
            message = f"{self._caller} deleted {memories} in one boot, and no rule allows that."
            return message, _get_deletion_remedy(self._context, self._group.all_losses)
        message = f"{memories} went missing from the store without a forget call."
        initial_count = len(self._group.worst_boot.durability.initial_nodes)
        lost_count = len(self._group.worst_boot_losses)
        if initial_count >= _MIN_EMPTIED_NODE_COUNT and lost_count > _EMPTIED_SHARE * initial_count:
            return message, _NOT_LOADED_REMEDY
        if self._loss.enclosing_builtins:
            return message, f"Look inside {self._loss.enclosing_builtins}."
        return message, "Look for a builtin that prunes, or a load or save that skips nodes."

    def _format_memories(self) -> str:
        initial_state = self._group.worst_boot.initial_state
        lost_ids = [loss.id for loss in self._group.worst_boot_losses]
        users_ids = [node_id for node_id in lost_ids if node_id in initial_state.node_ids]
        users_count = sum(node_id not in initial_state.canary_ids for node_id in users_ids)
        if initial_state.is_private and users_count:
            return f"{users_count:,} of your memories"
        return format_count(len(lost_ids), "memory", "memories")

    def _format_suffix(self) -> str:
        return f": {self._field_changes}" if self._field_changes else ""

    def _format_trigger(self) -> str:
        """Return the sentences that name the request and the search behind the losses, where those are known."""
        first_loss = self._losses[0]
        comparable_losses = [loss for loss in self._losses if loss.stack or not first_loss.stack]
        text = ""
        if first_loss.active_request and all(loss.active_request for loss in comparable_losses):
            text += f" It was serving {self._context.redactor.redact_route(first_loss.active_request.request)}."
        if search := self._search:
            text += (
                f" It deleted hits of {search.builtin}({_quote_text(search.query)}), which returned {search.hits:,}."
            )
        return text


def format_field_changes(context: CheckContext, fields: Iterable[FieldChange]) -> str:
    """Return each kind of change once, with one example of its values."""
    examples: dict[tuple[str, str], FieldChange] = {}
    for field in fields:
        examples.setdefault((field.name, field.description), field)
    return format_list([f"{field}{_format_values(context, field)}" for field in examples.values()], separator="; ")


def format_call_stack(stack: tuple[str, ...]) -> str:
    frames = [name for name in stack if name != "main"][:_MAX_SHOWN_FRAME_COUNT]
    return " < ".join(frames or stack) or "The soul"


def _format_values(context: CheckContext, field: FieldChange) -> str:
    if field.before is None and field.after is None:
        return ""
    expected = _format_value(context, field.name, field.before)
    actual = _format_value(context, field.name, field.after)
    offset = ""
    if field.name == "content" and isinstance(field.before, str) and isinstance(field.after, str):
        offset = f"; first difference at offset {_find_first_difference(field.before, field.after):,}"
    return f" (expected {expected}, got {actual}{offset})"


def _find_first_difference(expected: str, actual: str) -> int:
    offsets = compress(count(), map(ne, expected, actual, strict=False))
    return next(offsets, min(len(expected), len(actual)))


def _format_value(context: CheckContext, field_name: str, value: object) -> str:
    """Return `value`, or only its size if it may be private."""
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return f"[{format_list([f'{item:g}' for item in value], _MAX_SHOWN_NUMBER_COUNT)}]"
    if isinstance(value, list | dict):
        return format_count(len(value), "entry", "entries")
    if isinstance(value, str) and not _is_public_text(context, field_name, value):
        return f"a text of {format_count(len(value), 'character')}"
    return "nothing" if value is None else json.dumps(value)


def _is_public_text(context: CheckContext, field_name: str, text: str) -> bool:
    if field_name in CATEGORY_KEYS and text.isalpha():
        return True
    return len(text) <= _MAX_SHOWN_TEXT_LENGTH and field_name != "content" and context.redactor.is_public(text)


def _find_source_search(context: CheckContext, losses: Sequence[ObservedLoss]) -> Search | None:
    event = next((loss.source_search for loss in losses if loss.source_search), None)
    if event is None:
        return None
    query = context.redactor.redact_text(event.query, context.redactor.redact_output(event.query))
    return Search(event.builtin, query, len(event.hit_ids), event.stack)


def _get_field_remedy(field_names: Sequence[str]) -> str:
    if "content" in field_names:
        return _CONTENT_REMEDY
    return (
        "Make the soul leave these unchanged, and the runtime load and save them. "
        f"If the change is meant, add {', '.join(map(_quote_text, field_names))} to `volatile` under [store]."
    )


def _get_deletion_remedy(context: CheckContext, losses: Sequence[ObservedLoss]) -> str:
    """Offer a rule only for the soul's own bookkeeping: one public label, which it writes outside any request."""
    label, *other_labels = {get_field_text(loss.node, "label") for loss in losses}
    is_public_label = label and context.redactor.redact_text(label) == label
    if is_public_label and not other_labels and _is_written_without_request(context, label):
        return (
            "Stop this deletion. If it is meant, give the contract a [[forget]] rule with "
            f"label = {_quote_text(label)} and `keep`, `older_than` or `max`; `init` may have left one there as a "
            "comment."
        )
    if builtins := losses[0].enclosing_builtins:
        return f"These were deleted inside {builtins}. Check its arguments, and which nodes it selects."
    return _EXACT_MATCH_REMEDY


def _is_written_without_request(context: CheckContext, label: str) -> bool:
    boots = [evaluated_boot.boot for evaluated_boot in context.boots if evaluated_boot.initial_state.data]
    idle_intervals = [interval for boot in boots for interval in boot.intervals if not interval.sent_requests]
    events = (event for interval in idle_intervals for event in interval.events)
    return any(isinstance(event, NodeCreated) and event.label == label for event in events)


def _quote_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
