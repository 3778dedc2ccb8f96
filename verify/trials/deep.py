"""Build the `--deep` trials of a 25-hour boot, the sanitizers, a large store and a damaged store."""

from msgspec.structs import replace

from verify.base.spill import spill_if_large
from verify.contract.model import BootProfile, Contract, Scenario, Step
from verify.contract.values import parse_duration
from verify.datamodel.trial import InitialState, PassTime, ProbeRoutes, SendRequest, Start, Trial, TrialAction
from verify.runner.runner import run_trial
from verify.runner.soul_build import SoulBuild
from verify.store.editing import pad_store
from verify.store.snapshot import MAX_SNAPSHOT_BYTES, Store, parse_store
from verify.trials.baseline import CONDITIONAL_RESTART, build_boot_actions, build_trial
from verify.trials.canaries import Canary
from verify.trials.scenarios import build_scenario_trial
from verify.trials.workload import get_timer_steps, strip_expectations

LONG_DAY_SECONDS = 25 * 3600
LARGE_STORE_NODE_COUNT = 66_000  # overflows a 16-bit counter
SLOWDOWN_FACTOR = 4  # under the sanitizers, or on the large store
_MIN_LARGE_STORE_BYTES = 100 * LARGE_STORE_NODE_COUNT
_CALIBRATION_NODE_COUNT = 100
_PADDING_CANARY_BYTES = 30_000
_MIN_PADDING_SENTENCE_BYTES = 15
_DAY_EXACT_WAKE_COUNT = 1600  # enough for a heartbeat every minute
_DAY_COALESCED_WAKE_COUNT = 150
_LARGE_STORE_EXACT_WAKE_COUNT = 2  # each wake may save the whole store
_HEARTBEAT_STEP = Step(pass_time="61s", tick="61s")


def build_day_window(contract: Contract) -> PassTime:
    """Return a window of at least 25 hours, or an empty one if `[boot] window` is 0."""
    window_seconds = parse_duration(contract.boot.window)
    if window_seconds:
        window_seconds = max(window_seconds, LONG_DAY_SECONDS)
    return PassTime(window_seconds, _DAY_EXACT_WAKE_COUNT, _DAY_COALESCED_WAKE_COUNT)


def build_long_day_trial(contract: Contract, state: InitialState, profile: BootProfile | None) -> Trial:
    actions = (Start(), ProbeRoutes(), build_day_window(contract), CONDITIONAL_RESTART)
    return build_trial(state, "a long day", "long", profile, *actions)


def build_sanitized_trial(contract: Contract, state: InitialState, profile: BootProfile | None) -> Trial:
    actions = build_boot_actions(contract, program="sanitized")
    trial = build_trial(state, "sanitized", "sanitized", profile, *actions, CONDITIONAL_RESTART)
    return replace(trial, slowdown_factor=SLOWDOWN_FACTOR)


def build_sanitized_scenario_trial(contract: Contract, scenario: Scenario, state: InitialState) -> Trial:
    trial = build_scenario_trial(contract, scenario, state, program="sanitized")
    return replace(trial, name=f"{trial.name}, sanitized", purpose="sanitized", slowdown_factor=SLOWDOWN_FACTOR)


def build_large_state(soul: SoulBuild, base: InitialState, snapshot_node_count: int) -> InitialState:
    """Pad `base` to LARGE_STORE_NODE_COUNT nodes, or to twice `snapshot_node_count` if that is more."""
    node_count = max(LARGE_STORE_NODE_COUNT, 2 * snapshot_node_count)
    return _pad_state(base, node_count, with_vectors=_is_backfilling_vectors(soul, base))


def _is_backfilling_vectors(soul: SoulBuild, base: InitialState) -> bool:
    """Return whether the soul embeds each node without a vector at boot, which is too slow on the large store."""
    if not soul.contract.services.embedder:
        return False
    state = _pad_state(base, len(base.store.nodes) + _CALIBRATION_NODE_COUNT, with_vectors=False)
    history = run_trial(soul, Trial("calibration run", "losses_only", state, (Start(), ProbeRoutes())))
    return history.boots[0].served_vector_count >= _CALIBRATION_NODE_COUNT


def _pad_state(base: InitialState, node_count: int, with_vectors: bool) -> InitialState:
    assert base.data
    data = pad_store(bytes(base.data), node_count, base.store, with_vectors)
    state = replace(
        base, name="large store", data=spill_if_large(data), store=parse_store(data, base.store), size="large"
    )
    return state.copy_with_canaries(state.node_ids - base.node_ids)


def build_padding_canaries(snapshot_size_bytes: int) -> list[Canary]:
    """Return canaries that double the snapshot's size, or none if the large store is already that big."""
    if 2 * snapshot_size_bytes <= _MIN_LARGE_STORE_BYTES:
        return []
    padding_bytes = min(snapshot_size_bytes, MAX_SNAPSHOT_BYTES - snapshot_size_bytes)
    sentence_count = _PADDING_CANARY_BYTES // _MIN_PADDING_SENTENCE_BYTES
    return [
        Canary("Knowledge", "page", f"Page {index} of many. " * sentence_count)
        for index in range(padding_bytes // _PADDING_CANARY_BYTES + 1)
    ]


def build_large_store_trial(contract: Contract, state: InitialState) -> Trial:
    timer_steps = [_HEARTBEAT_STEP] if get_timer_steps(contract) else []
    waits = [PassTime(parse_duration(step.pass_time), _LARGE_STORE_EXACT_WAKE_COUNT, 1) for step in timer_steps]
    actions: tuple[TrialAction, ...] = (Start(), ProbeRoutes(), *waits, CONDITIONAL_RESTART)
    replay_steps = (*map(strip_expectations, contract.route), *timer_steps) if state.size == "large" else ()
    return Trial(state.name, "large", state, actions, replay_steps=replay_steps, slowdown_factor=SLOWDOWN_FACTOR)


def build_damaged_store_trial(contract: Contract, state: InitialState, write_steps: list[Step]) -> Trial:
    """Return a trial on the first half of the store file of `state`."""
    assert state.data
    truncated = replace(state, data=bytes(state.data)[: len(state.data) // 2], store=Store(), is_damaged=True)
    window = replace(build_day_window(contract), exact_wake_count=_DAY_COALESCED_WAKE_COUNT)
    actions: tuple[TrialAction, ...] = (Start(), ProbeRoutes(), *map(SendRequest, write_steps), window)
    return Trial("damaged store", "damaged", truncated, actions)
