"""What one boot started with, ended with and lost."""

from msgspec import Struct

from verify.checks.durability.forget_rules import RuleEvaluation
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.suppressions import SuppressionLog
from verify.contract.model import ForgetRule, Step
from verify.datamodel.history import Boot, History, StoreDump
from verify.datamodel.result import Witness
from verify.datamodel.trial import InitialState
from verify.datamodel.trial_kinds import TrialPurpose
from verify.runtime.nodes import Node
from verify.store.snapshot import Store


class BootDurability(Struct, frozen=True, kw_only=True):
    history: History
    boot: Boot
    initial_nodes: list[Node]
    initial_disk: Store  # the store's file when the boot began
    final_store: Store | None  # from the last memory dump, or else from disk
    losses: list[ObservedLoss]  # after suppressions, before rules
    unreadable_dumps: dict[Witness, StoreDump]  # saved stores from which no later boot recovered its memories
    compensated_witnesses: frozenset[Witness]  # witnesses that could not see, where the next boot showed the result
    has_unverified_writes: bool  # the boot did not start, and only a file that the gate cannot read may hold a write
    suppression_log: SuppressionLog


class EvaluatedBoot(Struct, frozen=True):
    durability: BootDurability
    evaluations: list[RuleEvaluation]

    @property
    def boot(self) -> Boot:
        return self.durability.boot

    @property
    def initial_state(self) -> InitialState:
        return self.durability.history.trial.initial_state

    @property
    def purpose(self) -> TrialPurpose:
        return self.durability.history.trial.purpose

    @property
    def disallowed_evaluations(self) -> list[RuleEvaluation]:
        return [evaluation for evaluation in self.evaluations if not evaluation.is_allowed]

    def format_declared_rule(self, rule: ForgetRule) -> str:
        """Return `rule` with its placeholders, since a value that a step substituted may be a memory's text."""
        for boot in self.durability.history.boots:
            for interval in boot.intervals:
                step = interval.sent_requests[-1].declared_route if interval.sent_requests else None
                declared_rules = step.forget if isinstance(step, Step) else ()
                for substituted_rule, declared_rule in zip(interval.forget_rules, declared_rules, strict=False):
                    if substituted_rule is rule:
                        return str(declared_rule)
        return str(rule)
