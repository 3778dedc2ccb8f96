"""The purposes for which a trial runs, and the traits of each. checks/policy.py gives each purpose's verdicts."""

from typing import Literal

from msgspec import Struct

TrialPurpose = Literal[
    "ordinary",
    "losses_only",  # as ordinary, but the soul may correctly answer otherwise, so its replies are not checked
    "quoted",
    "offline",
    "long",
    "edge_case_text",
    "nul",
    "sanitized",
    "large",
    "trace_run",  # records the calls at which faults can be injected
    "disk",
    "outage",
    "generations",
    "calendar",
    "clock_back",
    "kill",
    "second_instance",
    "damaged",
    "explored",
    "upgrade",
    "rollback",
]


class TrialKind(Struct, frozen=True, kw_only=True):
    is_baseline: bool = False  # the gate adds no trigger of its own
    is_reference: bool = False  # a baseline trial that also runs exactly as the contract states
    runs_contract_window: bool = False  # its clock runs through `[boot] window` or longer
    checks_replies: bool = True
    may_be_slow: bool = False  # the gate's own load can exceed the contract's timeout
    has_generated_requests: bool = False
    runs_single_window: bool = False  # no boot runs longer than `[boot] window`, so every tick can be afforded
    runs_full_day: bool = False  # its clock runs for 25 hours or longer in one boot
    advances_calendar: bool = False  # its wall clock moves through a year, or to selected dates
    enables_eg_diag: bool = True  # in a single-boot trial
    kills_soul: bool = False
    starts_second_instance: bool = False


_KINDS = frozendict[TrialPurpose, TrialKind](
    ordinary=TrialKind(is_baseline=True, is_reference=True, runs_contract_window=True, runs_single_window=True),
    losses_only=TrialKind(is_baseline=True, checks_replies=False, runs_single_window=True),
    quoted=TrialKind(checks_replies=False, runs_single_window=True, enables_eg_diag=False),
    long=TrialKind(runs_contract_window=True, runs_full_day=True),
    sanitized=TrialKind(runs_single_window=True),
    calendar=TrialKind(advances_calendar=True),
    kill=TrialKind(kills_soul=True),
    second_instance=TrialKind(starts_second_instance=True),
    large=TrialKind(may_be_slow=True),
    explored=TrialKind(has_generated_requests=True),
)
_DEFAULT_KIND = TrialKind()


def get_trial_kind(purpose: TrialPurpose) -> TrialKind:
    return _KINDS.get(purpose, _DEFAULT_KIND)
