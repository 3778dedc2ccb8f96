"""A trial as data: an initial state, a purpose and a sequence of actions. The runner executes any trial."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.base.spill import ByteSource, iter_chunks
from verify.contract.model import BootProfile, Contract, Step
from verify.datamodel.trial_kinds import TrialKind, TrialPurpose, get_trial_kind
from verify.store.snapshot import Store, compute_fast_digest

ProgramVariant = Literal["observed", "release", "sanitized", "previous"]


class InitialState(Struct, frozen=True, dict=True):
    """The store and the clock with which a trial starts. The contract's files are added to it."""

    name: str
    data: ByteSource | None  # the store file's contents; None if there is no file
    store: Store
    start_time: float  # when the soul's clock starts, in a boot with a virtual clock
    canary_ids: frozenset[str] = frozenset()
    is_private: bool = False  # it holds the user's own memories
    snapshot_file: str = ""  # which of several snapshots it comes from
    size: Literal["whole", "miniature", "large"] = "whole"  # as a scenario names it
    is_damaged: bool = False  # the file was deliberately truncated, and `store` is empty

    @cached_property
    def node_ids(self) -> frozenset[str]:
        return frozenset(node["id"] for node in self.store.nodes)

    def copy_with_canaries(self, node_ids: Iterable[str]) -> InitialState:
        return replace(self, canary_ids=self.canary_ids.union(node_ids))

    @cached_property
    def digest(self) -> str | None:
        return None if self.data is None else compute_fast_digest(iter_chunks(self.data))


class Start(Struct, frozen=True):
    """Boot, and wait until the soul is ready. A soul that is running is stopped first."""

    name: str = ""  # appended to the trial's name
    program: ProgramVariant = "observed"
    eg_diag: bool = True
    is_conditional: bool = False  # boot only if the store file alone does not show the persisted state
    traces_file_calls: bool = False  # its file calls are recorded, and can be made to fail
    is_log_on_stdout: bool = False
    traces_comparisons: bool = False  # record the strings that it compares with synthetic request values


class ProbeRoutes(Struct, frozen=True):
    """Request each of the contract's routes."""


class SendRequest(Struct, frozen=True):
    step: Step
    step_number: int = 0  # in its scenario


class PassTime(Struct, frozen=True):
    """Advance the virtual clock by `seconds`.

    The first `exact_wake_count` waits keep their length. The remaining time is coalesced into `coalesced_wake_count`.
    """

    seconds: float
    exact_wake_count: int | None = None
    coalesced_wake_count: int = 0
    # The wall clock may advance by this much at a time, if that saves work and skips no tick.
    wall_clock_step_seconds: float = 0
    # A heartbeat's save would hide an unsaved write that an earlier restart loses.
    requires_saved_store: bool = False


class MoveClock(Struct, frozen=True):
    """Step the wall clock of the running boot, or of the next boot if none is running."""

    seconds: float
    is_absolute: bool = False


class BeginStep(Struct, frozen=True):
    """Mark the start of a step, and arm its faults until the running boot (or else the next) ends."""

    step: Step
    step_number: int


class Kill(Struct, frozen=True):
    """Send SIGKILL."""


class Stop(Struct, frozen=True):
    """Send SIGTERM."""


TrialAction = Start | ProbeRoutes | SendRequest | PassTime | MoveClock | BeginStep | Kill | Stop


class Trial(Struct, frozen=True):
    name: str
    purpose: TrialPurpose
    initial_state: InitialState
    actions: tuple[TrialAction, ...] = ()
    profile: BootProfile | None = None
    env: dict[str, str] = {}  # overrides the profile's variables
    scenario_name: str | None = None  # the scenario that its requests come from
    replay_steps: tuple[Step, ...] = ()  # the steps that replay it, if it has a trigger
    injection_point: str = ""  # shared by the trials that inject different faults at one call
    needs_transient_variant: bool = False  # its persistent failure must also be tried as a transient one
    runs_every_tick: bool = False  # it runs each tick that another trial coalesced
    retry_of: str = ""  # the name of a trial whose virtual clock could not be advanced
    checks_replies: bool = True  # each boot first records its response to unknown paths
    answers_offline: bool = False  # a mock embedder and engram server answer at each offline address
    slowdown_factor: float = 1  # how much the gate's own load may slow the soul down

    @property
    def kind(self) -> TrialKind:
        return get_trial_kind(self.purpose)

    def get_declared_env(self, contract: Contract) -> dict[str, str]:
        """Return the boot's variables, with placeholders unsubstituted. An empty override unsets its variable."""
        profile = self._get_effective_profile(contract)
        overrides = (profile.env if profile else {}) | self.env
        variables = contract.boot.env | overrides
        return {name: value for name, value in variables.items() if value or name not in overrides}

    def _get_effective_profile(self, contract: Contract) -> BootProfile | None:
        """Return the trial's profile. In a rollback, each release uses its own profile of that name, or none."""
        if self.profile and self.purpose == "rollback":
            return next((profile for profile in contract.boot.profile if profile.name == self.profile.name), None)
        return self.profile
