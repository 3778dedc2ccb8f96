"""Build the trials that need no special trigger."""

from collections.abc import Iterator

from msgspec.structs import replace

from verify.contract.model import BootProfile, Contract
from verify.contract.values import parse_duration
from verify.datamodel.trial import (
    InitialState,
    MoveClock,
    PassTime,
    ProbeRoutes,
    ProgramVariant,
    Start,
    Trial,
    TrialAction,
)
from verify.datamodel.trial_kinds import TrialPurpose, get_trial_kind
from verify.trials.canaries import YEAR_SECONDS

# The last action of a trial. A journal, a sidecar file or a custom format is visible only in what the next boot loads.
CONDITIONAL_RESTART = Start("next boot", is_conditional=True)
# A loop with this period or a longer one is a heartbeat, and none of its ticks is coalesced.
_MIN_HEARTBEAT_SECONDS = 30
_MIN_EXACT_WAKE_COUNT = 40
# How many wakes cover the rest of a window, once a faster loop has used its exact wakes.
_COALESCED_WAKE_COUNT = 40
_SHORT_WINDOW_COALESCED_WAKE_COUNT = 3


def build_window(contract: Contract) -> PassTime:
    """Return a window that runs every heartbeat. A much faster loop is coalesced, and runs in full on a miniature."""
    seconds = parse_duration(contract.boot.window)
    exact_wake_count = max(_MIN_EXACT_WAKE_COUNT, int(seconds / _MIN_HEARTBEAT_SECONDS))
    return PassTime(seconds, exact_wake_count, _COALESCED_WAKE_COUNT)


def build_short_window(contract: Contract) -> PassTime:
    """Return a window with fewer coalesced wakes, for a store on which another boot runs the full window."""
    return replace(build_window(contract), coalesced_wake_count=_SHORT_WINDOW_COALESCED_WAKE_COUNT)


def build_boot_actions(
    contract: Contract, name: str = "", program: ProgramVariant = "observed", eg_diag: bool = True
) -> tuple[TrialAction, ...]:
    return Start(name, program, eg_diag), ProbeRoutes(), build_window(contract)


def format_trial_name(base_name: str, qualifier: str, profile: BootProfile | None) -> str:
    return ", ".join(filter(None, (base_name, qualifier, f"profile {profile.name}" if profile else "")))


def build_trial(
    state: InitialState, qualifier: str, purpose: TrialPurpose, profile: BootProfile | None, *actions: TrialAction
) -> Trial:
    """Return a trial that is named after `state`, `qualifier` and `profile`."""
    name = format_trial_name(state.name, qualifier, profile)
    return Trial(name, purpose, state, actions, profile, checks_replies=get_trial_kind(purpose).checks_replies)


def disable_diagnostics(trial: Trial) -> Trial:
    """Return `trial` without EG_DIAG, for so many ticks that logging each search would be most of the work."""
    actions = (replace(action, eg_diag=False) if isinstance(action, Start) else action for action in trial.actions)
    return replace(trial, actions=tuple(actions))


def override_timing(trial: Trial, qualifier: str, **changes: object) -> Trial:
    """Return a copy of `trial` with `changes` applied to each PassTime action. Only its losses are checked."""
    actions = tuple(replace(action, **changes) if isinstance(action, PassTime) else action for action in trial.actions)
    purpose = "losses_only" if trial.kind.is_reference else trial.purpose
    return replace(trial, name=f"{trial.name}, {qualifier}", purpose=purpose, actions=actions, checks_replies=False)


def build_genesis_trial(contract: Contract, empty_state: InitialState, profile: BootProfile | None) -> Trial:
    exact_window = PassTime(parse_duration(contract.boot.window))
    return build_trial(empty_state, "", "ordinary", profile, Start(), ProbeRoutes(), exact_window, CONDITIONAL_RESTART)


def build_production_trial(contract: Contract, state: InitialState, profile: BootProfile | None) -> Trial:
    first_boot = build_boot_actions(contract, "", "release", eg_diag=False)
    restart = CONDITIONAL_RESTART if state.data else Start("second boot")
    return build_trial(state, "production", "ordinary", profile, *first_boot, restart)


def build_snapshot_trials(contract: Contract, state: InitialState, profile: BootProfile | None) -> Iterator[Trial]:
    """Yield every baseline trial for `state`, which is the store that is closest to production's."""
    second_boot = (Start("second boot"), ProbeRoutes(), build_short_window(contract))
    yield build_trial(state, "", "ordinary", profile, *build_boot_actions(contract), *second_boot, CONDITIONAL_RESTART)
    future_boot = (MoveClock(10 * YEAR_SECONDS), *build_boot_actions(contract, eg_diag=False))
    yield build_trial(state, "ten years on", "losses_only", profile, *future_boot, CONDITIONAL_RESTART)
    yield build_production_trial(contract, state, profile)


def build_two_boot_trial(contract: Contract, state: InitialState, profile: BootProfile | None) -> Trial:
    """Return a trial with one boot that sets EG_DIAG and one that does not."""
    first_boot = build_boot_actions(contract)
    second_boot = build_boot_actions(contract, "second boot", eg_diag=False)
    return build_trial(state, "", "losses_only", profile, *first_boot, *second_boot, CONDITIONAL_RESTART)


def build_release_trial(state: InitialState, profile: BootProfile | None, is_log_on_stdout: bool) -> Trial:
    start = Start(program="release", is_log_on_stdout=is_log_on_stdout)
    return build_trial(state, "release", "ordinary", profile, start, ProbeRoutes(), CONDITIONAL_RESTART)


def build_immediate_restart_trial(contract: Contract, state: InitialState, profile: BootProfile | None) -> Trial:
    first_boot = (Start(eg_diag=False), ProbeRoutes())
    second_boot = (Start("second boot", eg_diag=False), ProbeRoutes(), build_short_window(contract))
    return build_trial(state, "restarted at once", "ordinary", profile, *first_boot, *second_boot)


def build_single_boot_trial(
    contract: Contract, state: InitialState, qualifier: str, purpose: TrialPurpose, profile: BootProfile | None = None
) -> Trial:
    actions = build_boot_actions(contract, eg_diag=get_trial_kind(purpose).enables_eg_diag)
    return build_trial(state, qualifier, purpose, profile, *actions, CONDITIONAL_RESTART)
