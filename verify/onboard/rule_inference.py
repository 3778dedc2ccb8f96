"""Infer `[[forget]]` rules from the deletions of trial boots. The rules are suggestions; only the user approves one.

A prune is visible only on a store with enough matching nodes, and one deletion count says little about its bound. So
the store is seeded with copies of each group of nodes that a boot creates or deletes, and the bound is inferred from
the copies that survive. Deletions that look untargeted get a warning, and never a rule.
"""

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.durability.observed_losses import ObservedLoss
from verify.contract.model import ForgetRule
from verify.contract.values import parse_duration
from verify.datamodel.case import Case
from verify.datamodel.history import History
from verify.datamodel.trial import InitialState
from verify.onboard.draft import ContractDraft, RuleSuggestion
from verify.onboard.draft_runner import DraftRunner
from verify.runtime.nodes import BOOT_COUNTER_LABEL, Node, get_field_text, get_node_type
from verify.trials.canaries import Canary

MASS_DELETION_THRESHOLD = 5  # more deletions than this need a measured bound to be suggested as a rule
_MAX_SUGGESTION_COUNT = 5  # a longer list is unlikely to be reviewed
_MAX_MEASURED_GROUP_COUNT = 8  # bounds the size of a seeded store
_COPY_COUNTS = (16, 64, 256)  # tried in turn, until the count exceeds the soul's bound
_AGES = ("1h", "2h", "6h", "12h", "24h", "36h", "48h", "3d", "7d", "14d", "30d", "60d", "90d", "180d", "1y")
_AGE_MARGIN_SECONDS = 60  # makes a copy strictly older than its entry in _AGES
_MEMORY_TYPES = ("", "Memory", "Knowledge", "Identity", "Value")
_MIN_LABEL_PREFIX_LENGTH = 4  # a shorter prefix would match unrelated labels
_MAX_COPIED_CONTENT_LENGTH = 200
_COPY_SALIENCE = 0.8
_MAX_LISTED_NAME_COUNT = 3  # of functions or labels in a message

type _Stack = tuple[str, ...]


class _NodeGroup(Struct, frozen=True):
    """The nodes that one rule would match."""

    selector: ForgetRule  # its bound is a placeholder
    sample_node: Node

    def matches_node(self, node: Node) -> bool:
        return self.selector.is_match(node["id"], get_field_text(node, "label"), get_node_type(node))

    def filter_deletions(self, evaluated_boot: EvaluatedBoot) -> list[ObservedLoss]:
        return [loss for loss in _list_unruled_deletions(evaluated_boot) if self.matches_node(loss.node)]

    def create_copy(self, index: int, age_seconds: float = 0) -> Canary:
        node_type = get_node_type(self.sample_node) or "Memory"
        content = f"{get_field_text(self.sample_node, 'content')[:_MAX_COPIED_CONTENT_LENGTH]} ({index})"
        return Canary(
            node_type, get_field_text(self.sample_node, "label"), content, age_seconds, salience=_COPY_SALIENCE
        )

    def suggest_rule(self, evidence: str, **bound: int | str) -> RuleSuggestion:
        return RuleSuggestion(replace(self.selector, **{"max": None} | bound), evidence)


class _DeletionAnalysis:
    """Classifies the deletions that no rule covers, by the call stack that made them."""

    def __init__(self, evaluated_boots: Sequence[EvaluatedBoot]) -> None:
        self._routine_groups = _group_by_label(_iter_routinely_created_nodes(evaluated_boots))
        self._canary_ids = frozenset[str]().union(*(boot.initial_state.canary_ids for boot in evaluated_boots))
        self._counter_stacks = set(map(_find_counter_stack, evaluated_boots)) - {()}
        self.bookkeeping_groups = list(self._routine_groups)  # their bounds are measured; deleted ones come first
        self.memory_groups: list[_NodeGroup] = []  # a few memories that were deleted by a targeted call
        self.runaway_stacks: set[_Stack] = set()  # searches for the boot counter that delete many memories
        self.warnings: list[str] = []
        losses = [loss for boot in evaluated_boots for loss in _list_unruled_deletions(boot)]
        losses_by_stack: dict[_Stack, list[ObservedLoss]] = defaultdict(list)
        for loss in losses:
            losses_by_stack[loss.stack].append(loss)
        for stack, stack_losses in losses_by_stack.items():
            self._classify_losses(stack, stack_losses)
        self.bookkeeping_groups.sort(key=lambda group: not any(group.matches_node(loss.node) for loss in losses))

    def _classify_losses(self, stack: _Stack, losses: Sequence[ObservedLoss]) -> None:
        other_losses = [loss for loss in losses if not self._is_routine(loss.node)]
        memory_losses = [loss for loss in other_losses if get_node_type(loss.node) in _MEMORY_TYPES]
        memory_ids = {loss.id for loss in memory_losses}
        if self._is_untargeted(stack, memory_ids, has_routine_losses=len(other_losses) < len(losses)):
            self._record_untargeted_losses(stack, other_losses, len(memory_ids))
        else:
            self.memory_groups += _group_by_label(loss.node for loss in memory_losses)
            self.bookkeeping_groups += _group_by_type([loss.node for loss in other_losses if loss.id not in memory_ids])

    def _is_routine(self, node: Node) -> bool:
        return any(group.matches_node(node) for group in self._routine_groups)

    def _is_untargeted(self, stack: _Stack, memory_ids: set[str], has_routine_losses: bool) -> bool:
        if not memory_ids:
            return False
        # A call that is meant for routine nodes or the counter must not delete any memory as well.
        if stack and (has_routine_losses or stack in self._counter_stacks):
            return True
        return len(memory_ids) > MASS_DELETION_THRESHOLD or not memory_ids.isdisjoint(self._canary_ids)

    def _record_untargeted_losses(self, stack: _Stack, losses: Sequence[ObservedLoss], memory_count: int) -> None:
        self.warnings.append(_format_untargeted_warning(losses))
        if memory_count > MASS_DELETION_THRESHOLD and stack in self._counter_stacks:
            self.runaway_stacks.add(stack)


class _BoundProbe:
    """Boots the soul on seeded stores, to measure the bound of each prune."""

    def __init__(self, runner: DraftRunner, draft: ContractDraft, genesis_state: InitialState, case: Case) -> None:
        self._runner = runner
        self._soul_build = runner.create_soul_build(draft)
        self._genesis_state = genesis_state
        self._case = case

    def evaluate_baseline_boots(self, histories: list[History]) -> list[EvaluatedBoot]:
        context = CheckContext(replace(self._case, subject=self._soul_build.subject, histories=histories))
        return [boot for boot in context.boots if boot.durability.history.trial.kind.is_baseline]

    def measure_bounds(self, groups: Sequence[_NodeGroup], runaway_stacks: set[_Stack]) -> dict[int, RuleSuggestion]:
        """Return a `keep` or an `older_than` rule for each of `groups` that has such a bound, by index."""
        suggestions = {}
        pending_groups = dict(enumerate(groups))
        for copy_count in _COPY_COUNTS:
            if not pending_groups:
                break
            evaluated_boot = self._boot_with_copies(pending_groups.values(), copy_count)
            for index, group in list(pending_groups.items()):
                if suggestion := _infer_keep_bound(group, evaluated_boot, copy_count, runaway_stacks):
                    suggestions[index] = suggestion
                    del pending_groups[index]
        if pending_groups:
            evaluated_boot = self._boot_with_aged_copies(list(pending_groups.values()))
            for index, group in pending_groups.items():
                if suggestion := _infer_age_bound(group, evaluated_boot):
                    suggestions[index] = suggestion
        return suggestions

    def _boot_with_copies(self, groups: Iterable[_NodeGroup], copy_count: int) -> EvaluatedBoot:
        return self._run_seeded_boot([group.create_copy(index) for group in groups for index in range(copy_count)])

    def _boot_with_aged_copies(self, groups: Sequence[_NodeGroup]) -> EvaluatedBoot:
        """Boot with one copy of each group for each of `_AGES`. Copy 0 is the oldest."""
        copies = []
        for index, age in enumerate(reversed(_AGES)):
            copies += [group.create_copy(index, parse_duration(age) + _AGE_MARGIN_SECONDS) for group in groups]
        return self._run_seeded_boot(copies)

    def _run_seeded_boot(self, canaries: Sequence[Canary]) -> EvaluatedBoot:
        initial_state = self._runner.create_seeded_state(self._soul_build, self._genesis_state, canaries)
        return self.evaluate_baseline_boots([self._runner.run_baseline_boot(self._soul_build, initial_state)])[0]


def infer_forget_rules(
    runner: DraftRunner, draft: ContractDraft, genesis_state: InitialState, case: Case
) -> ContractDraft:
    """Return `draft` with rule suggestions and warnings. `case` has the trials that the gate itself runs."""
    runner.report_progress("measuring deletions")
    probe = _BoundProbe(runner, draft, genesis_state, case)
    histories = [history for history in case.histories if not history.trial.scenario_name]
    evaluated_boots = [
        boot for boot in probe.evaluate_baseline_boots(histories) if boot.boot.start.program == "observed"
    ]
    analysis = _DeletionAnalysis(evaluated_boots)
    measured_groups = analysis.bookkeeping_groups[:_MAX_MEASURED_GROUP_COUNT]
    measured_suggestions = probe.measure_bounds(measured_groups, analysis.runaway_stacks)
    groups = analysis.bookkeeping_groups + analysis.memory_groups
    suggestions, suggestion_warnings = _build_suggestions(groups, measured_suggestions, evaluated_boots)
    warnings = [*analysis.warnings, *suggestion_warnings, *_iter_violation_warnings(evaluated_boots)]
    return replace(draft, rule_suggestions=suggestions, warnings=(*dict.fromkeys(warnings), *draft.warnings))


def _build_suggestions(
    groups: Sequence[_NodeGroup],
    measured_suggestions: dict[int, RuleSuggestion],
    evaluated_boots: Sequence[EvaluatedBoot],
) -> tuple[tuple[RuleSuggestion, ...], list[str]]:
    """Return the suggestions and the warnings. A group with no measured bound gets its largest count as `max`."""
    suggestions = []
    warnings = []
    for index, group in enumerate(groups):
        losses = max(map(group.filter_deletions, evaluated_boots), key=len, default=[])
        if index in measured_suggestions:
            suggestions.append(measured_suggestions[index])
        elif len(losses) > MASS_DELETION_THRESHOLD:
            warnings.append(_format_untargeted_warning(losses))
        elif losses:
            evidence = f"{_format_call_stack(losses[0].stack)} deleted {len(losses)} in one boot"
            suggestions.append(group.suggest_rule(evidence, max=len(losses)))
    suggestions = list({suggestion.rule: suggestion for suggestion in suggestions}.values())
    if len(suggestions) > _MAX_SUGGESTION_COUNT:
        warnings.append(
            f"The boots deleted {len(suggestions)} kinds of node. "
            f"Only the first {_MAX_SUGGESTION_COUNT} have a rule below."
        )
    return tuple(suggestions[:_MAX_SUGGESTION_COUNT]), warnings


def _iter_violation_warnings(evaluated_boots: Sequence[EvaluatedBoot]) -> Iterator[str]:
    """Yield a warning for each kind of violation that no suggested rule can allow."""
    evaluations = [evaluation for boot in evaluated_boots for evaluation in boot.evaluations]
    if any(not evaluation.is_allowed and evaluation.loss.kind != "deleted" for evaluation in evaluations):
        yield "A boot changed the text of a memory or lost an edge. `check` will name each one."
    violated_rules = filter(None, (evaluation.violated_rule for evaluation in evaluations))
    if any(rule.label == BOOT_COUNTER_LABEL for rule in violated_rules):
        yield "A boot deleted more than one boot counter, which no rule can allow. `check` will name them."


def _list_unruled_deletions(evaluated_boot: EvaluatedBoot) -> list[ObservedLoss]:
    return [
        evaluation.loss
        for evaluation in evaluated_boot.evaluations
        if not evaluation.matching_rules and evaluation.loss.kind == "deleted"
    ]


def _iter_routinely_created_nodes(evaluated_boots: Sequence[EvaluatedBoot]) -> Iterator[Node]:
    """Yield the nodes that were created on an existing store, and so not by genesis."""
    for evaluated_boot in evaluated_boots:
        if evaluated_boot.initial_state.data:
            yield from evaluated_boot.boot.created_nodes


def _find_counter_stack(evaluated_boot: EvaluatedBoot) -> _Stack:
    """Return the stack that deleted the boot counter, whose rule is the only one in a draft."""
    return next((evaluation.loss.stack for evaluation in evaluated_boot.evaluations if evaluation.matching_rules), ())


def _group_by_label(nodes: Iterable[Node]) -> list[_NodeGroup]:
    sample_by_glob: dict[str, Node] = {}
    for node in nodes:
        label = get_field_text(node, "label")
        if label and label != BOOT_COUNTER_LABEL and label.isprintable():
            sample_by_glob.setdefault(_build_label_glob(label), node)
    return [_NodeGroup(ForgetRule(label=label_glob, max=0), node) for label_glob, node in sample_by_glob.items()]


def _build_label_glob(label: str) -> str:
    """Return a glob for `label`, with `*` in place of a number or an id after its last `:` or `-`."""
    prefix = label[: max(label.rfind(":"), label.rfind("-")) + 1]
    if len(prefix) >= _MIN_LABEL_PREFIX_LENGTH and any(map(str.isdigit, label.removeprefix(prefix))):
        return glob.escape(prefix) + "*"
    return glob.escape(label)


def _group_by_type(nodes: Sequence[Node]) -> list[_NodeGroup]:
    """Return one group per node type. It selects by label if all nodes of the type share one, or else by type."""
    groups = []
    for node_type in filter(str.isprintable, dict.fromkeys(map(get_node_type, nodes))):
        typed_nodes = [node for node in nodes if get_node_type(node) == node_type]
        label_groups = _group_by_label(typed_nodes)
        if label_groups and all(map(label_groups[0].matches_node, typed_nodes)):
            groups.append(label_groups[0])
        else:
            groups.append(_NodeGroup(ForgetRule(node_type=node_type, max=0), typed_nodes[0]))
    return groups


def _infer_keep_bound(
    group: _NodeGroup, evaluated_boot: EvaluatedBoot, copy_count: int, runaway_stacks: set[_Stack]
) -> RuleSuggestion | None:
    """Return a `keep` rule if the boot pruned `group`.

    Deletions from `runaway_stacks` are not a prune, and neither is the deletion of every node that existed before.
    """
    final_store = evaluated_boot.durability.final_store
    remaining_count = sum(map(group.matches_node, final_store.nodes)) if final_store else 0
    created_count = sum(map(group.matches_node, evaluated_boot.boot.created_nodes))
    losses = [loss for loss in group.filter_deletions(evaluated_boot) if loss.stack not in runaway_stacks]
    if len(losses) <= 1 or remaining_count <= created_count:
        return None
    evidence = f"given {copy_count} more of these, {_format_call_stack(losses[0].stack)} left {remaining_count}"
    return group.suggest_rule(evidence, keep=remaining_count)


def _infer_age_bound(group: _NodeGroup, evaluated_boot: EvaluatedBoot) -> RuleSuggestion | None:
    """Return an `older_than` rule if the boot deleted exactly the oldest copies of `group`, and not all of them."""
    canary_ids = evaluated_boot.initial_state.canary_ids
    losses = [loss for loss in group.filter_deletions(evaluated_boot) if loss.id in canary_ids]
    if not 0 < len(losses) < len(_AGES):
        return None
    deleted_contents = {get_field_text(loss.node, "content") for loss in losses}
    if deleted_contents != {group.create_copy(index).content for index in range(len(losses))}:
        return None
    age = _AGES[-len(losses)]
    return group.suggest_rule(f"{_format_call_stack(losses[0].stack)} deleted those older than {age}", older_than=age)


def _format_call_stack(stack: _Stack) -> str:
    if not stack:
        return "the runtime"
    function_names = [name for name in stack if name != "main"]
    return " < ".join(function_names[:_MAX_LISTED_NAME_COUNT] or stack)


def _format_untargeted_warning(losses: Sequence[ObservedLoss]) -> str:
    labels = list(dict.fromkeys(get_field_text(loss.node, "label") or "(no label)" for loss in losses))
    node_count = len({loss.id for loss in losses})
    category = "Mass" if node_count > MASS_DELETION_THRESHOLD else "Stray"
    return (
        f"{category} deletion: {_format_call_stack(losses[0].stack)} deleted "
        f"{format_count(node_count, 'memory', 'memories')} ({format_list(labels, _MAX_LISTED_NAME_COUNT)}). "
        "No rule is offered for it; `check` will block."
    )
