"""Apply a step's rules to the deletions of a request during which the soul died.

No memory dump follows such a request, so its deletions first appear on disk or in the next boot, outside its interval.
The step's rules allow them there, and their bounds still count every deletion of that request together.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from verify.checks.durability.observed_losses import INTERRUPTED_REQUEST_SCOPE, ObservedLoss
from verify.contract.model import ForgetRule
from verify.datamodel.history import Boot


class InterruptedRequests:
    def __init__(self) -> None:
        self._rules: tuple[ForgetRule, ...] = ()  # of requests whose effect no dump has shown yet
        self.counted_losses: list[ObservedLoss] = []  # the losses of those requests that earlier boots showed

    def assign_step_rules(
        self, boot: Boot, losses: Sequence[ObservedLoss], is_missing_at_load: Callable[[ObservedLoss], bool]
    ) -> list[ObservedLoss]:
        """Return `losses`, with the rules of an interrupted request on each that the request can have caused."""
        own_steps = _find_interrupted_steps(boot)
        assigned = []
        for loss in losses:
            # What a dump has shown, the request can have removed only before this boot.
            rules_by_scope = {} if "memory" in loss.witnesses else dict(own_steps)
            if is_missing_at_load(loss) or not boot.dumps:
                rules_by_scope[INTERRUPTED_REQUEST_SCOPE] = self._rules
            assigned.append(_assign_to_step(loss, rules_by_scope))
        return assigned

    def finish_boot(self, boot: Boot, losses: Sequence[ObservedLoss]) -> None:
        if boot.dumps:
            self._rules = ()
            self.counted_losses = []
        rules_by_scope = _find_interrupted_steps(boot)
        self._rules += tuple(rule for rules in rules_by_scope.values() for rule in rules)
        scopes = {INTERRUPTED_REQUEST_SCOPE, *rules_by_scope}
        if self._rules:
            self.counted_losses = self.counted_losses + [loss for loss in losses if loss.step_scope in scopes]


def _find_interrupted_steps(boot: Boot) -> dict[int, tuple[ForgetRule, ...]]:
    """Return the rules of each interval of `boot` that an injected fault left without a dump, by its index."""
    if not boot.injected_fault_names:
        return {}
    return {index: interval.forget_rules for index, interval in enumerate(boot.intervals) if not interval.memory_dump}


def _assign_to_step(loss: ObservedLoss, rules_by_scope: dict[int, tuple[ForgetRule, ...]]) -> ObservedLoss:
    """A loss that a call explains, or that another step's rules match, belongs to its own interval."""
    if loss.has_delete_call or any(map(loss.is_matched_by, loss.step_rules)):
        return loss
    for scope, rules in rules_by_scope.items():
        if any(map(loss.is_matched_by, rules)):
            return replace(loss, step_rules=rules, step_scope=scope)
    return loss
