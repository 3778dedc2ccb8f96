"""A defect that a check found in a history, before the policy has decided what it means for the verdict."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from msgspec import Struct

from verify.datamodel.result import Finding
from verify.datamodel.trial_kinds import TrialPurpose

ViolationKind = Literal[
    "machine",  # the gate, its sandbox or the machine could not give the soul what it needs
    "refusal",  # the soul exited, or never became ready
    "crash",  # the soul died, exceeded a limit, or did not stop cleanly
    "window",  # the virtual clock could not be run
    "reply",  # a response to one of the contract's routes is wrong
    "step",  # a response to a scenario's step is wrong
    "weakness",  # inferred, and not reproduced
    "deleted",  # a call deleted a node against the rules
    "vanished",  # a node, field, edge or table was lost with no such call
    "write_lost",  # an acknowledged or saved write did not survive a restart
    "unreadable",  # a saved store cannot be parsed
    "unbootable",  # after an injected fault, a fault-free boot does not start
    "overwritten",  # a store that failed to load was replaced
    "damage",  # a fixture, or a value that the soul writes, is corrupt
    "blind",  # a witness missed part of a boot
    "unanswered",  # no mock service answered a connection
    "memory_error",
]
LOSS_KINDS: tuple[ViolationKind, ...] = (
    "deleted",
    "vanished",
    "write_lost",
    "unreadable",
    "unbootable",
    "overwritten",
    "damage",
)


class CauseKey(NamedTuple):
    """The identity of a defect. Violations with equal keys are one finding, whichever boots showed them."""

    code: str
    stack: tuple[str, ...]
    names: tuple[str, ...]  # routes, fields, builtins or addresses
    detail: Hashable


class Violation(Struct, frozen=True):
    """`detail` holds the values, other than the finding's code, functions and names, that make it a distinct defect."""

    purpose: TrialPurpose
    kind: ViolationKind
    finding: Finding
    detail: Hashable = ()
    snapshot_file: str = ""  # for a violation that no boot showed, if it belongs to one of several snapshots

    @property
    def cause(self) -> CauseKey:
        return CauseKey(self.finding.code, self.finding.functions, self.finding.names, self.detail)
