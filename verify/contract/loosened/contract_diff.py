"""Compare two contracts, or two locks, semantically. A change that may either loosen or tighten is listed."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from verify.base.text import format_duration, format_list
from verify.contract.lock import Lock
from verify.contract.loosened.keys import find_other_changes, format_canonical_json, redact_query_string
from verify.contract.loosened.routes import find_route_loosenings, find_scenario_loosenings
from verify.contract.loosened.rules import find_rule_loosenings
from verify.contract.model import AcceptedFinding, BootTable, ContractDocument, ExploreTable, LimitsTable, ServicesTable
from verify.contract.values import parse_address, parse_duration, parse_version

# The keys that this module compares, and those that do not affect what the gate allows.
_HANDLED_KEYS = (
    *("file", "sha256", "runtime", "soul", "build", "limits", "forget", "accept", "route", "scenario", "recall"),
    "explore",
    *(f"store.{key}" for key in ("snapshot", "path", "volatile")),
    *(f"boot.{key}" for key in ("ready", "timeout", "port", "forget_log", "window", "tick", "env", "profile")),
    *("boot.files", "boot.may_change"),
    *(f"services.{key}" for key in ("offline", "embedder", "engram", "stub")),
)
_HANDLED_LOCK_KEYS = ("format", "version", "files")


def find_contract_loosenings(before: ContractDocument, after: ContractDocument) -> Iterator[str]:
    yield from find_rule_loosenings(before.forget, after.forget)
    yield from _compare_accepted_findings(before.accept, after.accept)
    yield from _compare_inputs(before, after)
    yield from _compare_boot_expectations(before.boot, after.boot)
    yield from find_route_loosenings(before.route, after.route)
    yield from find_scenario_loosenings(before, after)
    yield from _compare_boot_durations(before.boot, after.boot)
    yield from _compare_limits(before.limits, after.limits)
    yield from _compare_environments(before.boot, after.boot)
    yield from _compare_offline_addresses(before.services, after.services)
    yield from _compare_mock_services(before.services, after.services)
    yield from _compare_exploration(before.explore, after.explore)
    yield from find_other_changes(before, after, _HANDLED_KEYS)


def find_lock_loosenings(before: Lock | None, after: Lock | None) -> Iterator[str]:
    if before and after:
        yield from _compare_pinned_runtimes(before, after)
        yield from _compare_other_pins(before, after)
    elif before:
        yield "the lock was removed"
    elif after:
        yield "the lock did not exist at the base: review the runtime"


def _compare_pinned_runtimes(before: Lock, after: Lock) -> Iterator[str]:
    is_same_version = parse_version(before.version) == parse_version(after.version)
    if not is_same_version:
        yield f"pin changed: the runtime went from {before.version} to {after.version}"
    if changed_files := sorted(_find_changed_keys(before.files, after.files)):
        qualifier = f" under the same version, {after.version}" if is_same_version else ""
        yield f"pinned files changed{qualifier}: {format_list(changed_files)}"


def _compare_other_pins(before: Lock, after: Lock) -> Iterator[str]:
    for key in Lock.__struct_fields__:
        old_value = getattr(before, key)
        new_value = getattr(after, key)
        if key not in _HANDLED_LOCK_KEYS and old_value not in (None, new_value):
            yield f"pin changed: {key} went from {old_value} to {new_value or 'none'}"


def _compare_accepted_findings(before: Sequence[AcceptedFinding], after: Sequence[AcceptedFinding]) -> Iterator[str]:
    for finding in after:
        description = f"{finding.code} in {finding.function or 'every function'} until {finding.expires}"
        old_expiry_dates = [
            old.expires for old in before if old.code == finding.code and old.function in (None, finding.function)
        ]
        if not old_expiry_dates:
            yield f"finding accepted: {description} ({finding.reason})"
        elif finding.expires > max(old_expiry_dates):
            yield f"accepted finding extended: {description} (was {max(old_expiry_dates)})"


def _compare_inputs(before: ContractDocument, after: ContractDocument) -> Iterator[str]:
    if removed_builtins := _subtract_items(before.runtime.builtins, after.runtime.builtins):
        yield f"builtins no longer required: {', '.join(removed_builtins)}"
    if added_fields := _subtract_items(after.store.volatile, before.store.volatile):
        yield f"fields now volatile: {', '.join(added_fields)}"
    yield from _compare_paths("soul.source", _normalize_path(before.soul.source), _normalize_path(after.soul.source))
    yield from _compare_paths(
        "store.snapshot", _normalize_path(before.store.snapshot), _normalize_path(after.store.snapshot)
    )
    yield from _compare_paths("store.path", before.store.path, after.store.path)
    if before.soul.regenerate not in (None, after.soul.regenerate):
        yield f"soul.regenerate {'changed' if after.soul.regenerate else 'dropped'}"


def _compare_paths(key: str, old_path: str | None, new_path: str | None) -> Iterator[str]:
    if not old_path or old_path == new_path:
        return
    if new_path:
        yield f"{key} changed from {format_canonical_json(old_path)} to {format_canonical_json(new_path)}"
    else:
        yield f"{key} dropped (was {format_canonical_json(old_path)})"


def _compare_boot_expectations(before: BootTable, after: BootTable) -> Iterator[str]:
    if before.ready != after.ready:
        yield f"boot.ready changed from {redact_query_string(before.ready)} to {redact_query_string(after.ready)}"
    if added_patterns := _subtract_items(after.may_change, before.may_change):
        yield f"fixture files that may now change: {', '.join(added_patterns)}"
    if removed_files := _subtract_items(before.files, after.files):
        yield f"fixture files removed: {', '.join(removed_files)}"
    if before.forget_log != after.forget_log:
        yield "boot.forget_log changed, which decides what counts as a logged deletion"


def _compare_boot_durations(before: BootTable, after: BootTable) -> Iterator[str]:
    old_window = parse_duration(before.window)
    new_window = parse_duration(after.window)
    if new_window < old_window:
        yield f"boot.window shortened from {format_duration(old_window)} to {format_duration(new_window)}"
    new_tick = parse_duration(after.tick)
    if new_tick > parse_duration(before.tick):
        yield f"boot.tick raised to {format_duration(new_tick)}"
    if after.timeout > before.timeout:
        yield f"boot.timeout raised from {format_duration(before.timeout)} to {format_duration(after.timeout)}"


def _compare_limits(before: LimitsTable, after: LimitsTable) -> Iterator[str]:
    for key in before.__struct_fields__:
        old_limit = getattr(before, key)
        new_limit = getattr(after, key)
        if new_limit > old_limit:
            yield f"limits.{key} raised from {old_limit} to {new_limit}"


def _compare_environments(before: BootTable, after: BootTable) -> Iterator[str]:
    """Yield the changes to `env` and to the profiles. Only names are shown, because a value may be a secret."""
    if changed_names := _find_changed_keys(before.env, after.env):
        yield f"boot.env changed, so the soul starts differently: {', '.join(changed_names)}"
    new_environments = {profile.name: profile.env for profile in after.profile}
    for profile in before.profile:
        if profile.env in new_environments.values():  # unchanged, or only renamed
            continue
        if profile.name in new_environments:
            changed_names = _find_changed_keys(profile.env, new_environments[profile.name])
            yield f"profile {profile.name!r} changed: {', '.join(changed_names)}"
        else:
            yield f"profile removed: {profile.name!r}"


def _compare_offline_addresses(before: ServicesTable, after: ServicesTable) -> Iterator[str]:
    old_addresses = set(map(parse_address, before.offline))
    added_addresses = []
    for address in map(parse_address, after.offline):
        all_ports_address = address._replace(port=0)
        if address not in old_addresses and all_ports_address not in old_addresses:
            added_addresses.append(str(address))
    if added_addresses:
        yield f"addresses now offline: {', '.join(added_addresses)}"


def _compare_mock_services(before: ServicesTable, after: ServicesTable) -> Iterator[str]:
    for name in ("embedder", "engram"):
        if getattr(before, name) and not getattr(after, name):
            yield f"services.{name} removed"
    if stub_addresses := [f"{stub.host}:{stub.port}" for stub in _subtract_items(after.stub, before.stub)]:
        yield f"stub responses added or changed: {', '.join(dict.fromkeys(stub_addresses))}"


def _compare_exploration(before: ExploreTable, after: ExploreTable) -> Iterator[str]:
    if skipped_routes := _subtract_items(after.skip, before.skip):
        yield f"routes no longer explored: {', '.join(map(redact_query_string, skipped_routes))}"
    if after.requests < before.requests:
        yield f"explore.requests lowered from {before.requests} to {after.requests}"


def _subtract_items[T](items: Iterable[T], excluded_items: Collection[T]) -> list[T]:
    return [item for item in items if item not in excluded_items]


def _find_changed_keys(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def _normalize_path(path: str | None) -> str | None:
    return os.path.normpath(path) if path else path
