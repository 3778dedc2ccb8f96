"""Check a boot's effects on its home directory, other than the loss of individual memories."""

import fnmatch
import json
from collections.abc import Iterable, Iterator

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.properties.runtime_conformance import is_opaque_store_format
from verify.checks.reporting.loss_messages import format_field_changes
from verify.checks.violations import Violation
from verify.datamodel.events import NodeCreated
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, TerminationReason
from verify.datamodel.result import Finding
from verify.datamodel.trial import InitialState
from verify.runtime.nodes import BOOT_COUNTER_LABEL, Node, filter_nodes_by_id
from verify.store.compare import Change
from verify.store.snapshot import StoreParseError, parse_json
from verify.store.type_profile import TypeProfile

_MAX_SAMPLE_NODE_COUNT = 1000  # bounds the cost of a type profile on a large store

type _ProfileCache = dict[str | None, TypeProfile]  # by the digest of the initial state


def find_file_integrity_violations(context: CheckContext) -> Iterator[Violation]:
    for snapshot in context.case.snapshots:
        yield from _find_duplicate_counters(context, snapshot)
    profile_cache: _ProfileCache = {}
    for evaluated_boot in context.iter_unrestricted_boots():
        yield from _find_unreadable_store(context, evaluated_boot)
        yield from _find_overwritten_store(evaluated_boot)
        yield from _find_changed_fixtures(context, evaluated_boot)
        yield from _find_torn_fixtures(context, evaluated_boot)
        if evaluated_boot.durability.history.trial.kind.is_reference:
            yield from _find_type_mismatches(context, evaluated_boot, profile_cache)
            yield from _find_accumulating_counters(context, evaluated_boot)


def _find_unreadable_store(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    dumps = evaluated_boot.durability.unreadable_dumps
    dump = dumps.get("disk") or dumps.get("memory")
    if not dump or any(map(is_opaque_store_format, context.case.seed_results)):
        return
    is_on_disk = "disk" in dumps
    finding = Finding(
        FindingCode.STORE_UNREADABLE,
        f"The store {'on disk' if is_on_disk else 'that engram_save writes'} cannot be read: {dump.error}.",
        "Make engram_save write complete JSON to a temporary file, then rename it. The next boot would load nothing.",
        boots=(evaluated_boot.boot.name,),
        output=dump.error,
    )
    # The error's text has a line and a column, which differ between boots that show one defect.
    yield Violation(evaluated_boot.purpose, "unreadable", finding, (is_on_disk, dump.is_corrupt))


def _find_overwritten_store(evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    initial_state = evaluated_boot.initial_state
    boot = evaluated_boot.boot
    if initial_state.is_damaged and initial_state.digest not in (boot.disk_dump.digest, *boot.other_file_digests):
        finding = Finding(
            FindingCode.STORE_OVERWRITES_DAMAGED,
            "The soul overwrites a store that it cannot load, which destroys the recoverable data.",
            "If the store exists and does not load, exit, or move it aside first.",
            boots=(boot.name,),
        )
        yield Violation(evaluated_boot.purpose, "overwritten", finding)


def _get_fixtures_before(context: CheckContext, evaluated_boot: EvaluatedBoot) -> dict[str, bytes | None]:
    """Return the contents of the contract's files at the start of the boot."""
    fixtures: dict[str, bytes | None] = dict(context.case.subject.fixtures)
    for boot in evaluated_boot.durability.history.boots:
        if boot is evaluated_boot.boot:
            break
        if boot.intervals:
            fixtures = boot.intervals[-1].fixtures
    return fixtures


def _find_changed_fixtures(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    previous_fixtures = _get_fixtures_before(context, evaluated_boot)
    mutable_patterns = context.contract.boot.may_change
    for interval in boot.intervals:
        # A step's patterns apply to the rest of the boot, since the soul may write the file later.
        mutable_patterns += interval.mutable_file_patterns
        for name, data in interval.fixtures.items():
            if _is_equivalent_file(previous_fixtures[name], data):
                continue
            if any(fnmatch.fnmatch(name, pattern) for pattern in mutable_patterns):
                continue
            is_removed = data is None
            finding = Finding(
                FindingCode.STORE_FILE_CHANGED,
                f"The soul {'removed' if is_removed else 'changed'} {name}.",
                f"Do not modify the file. If this is intended, add {json.dumps(name)} to `may_change`, under "
                "[boot] or in the step.",
                boots=(boot.name,),
                names=(name,),
            )
            yield Violation(evaluated_boot.purpose, "damage", finding, is_removed)
        previous_fixtures = interval.fixtures


def _find_torn_fixtures(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    """Yield a violation for each JSON file that is still invalid in the last boot after an injected fault.

    `may_change` does not allow that. Earlier boots are not checked, so that a fault-free boot can repair the file.
    """
    boot = evaluated_boot.boot
    boots = evaluated_boot.durability.history.boots
    if boot is not boots[-1]:
        return
    if not any(other.termination_reason is TerminationReason.FAULT_INJECTED for other in boots):
        return
    fixtures = boot.intervals[-1].fixtures if boot.intervals else _get_fixtures_before(context, evaluated_boot)
    for name, data in fixtures.items():
        if data is not None and _is_json_document(context.case.subject.fixtures[name]) and not _is_json_document(data):
            finding = Finding(
                FindingCode.STORE_FILE_TORN,
                f"The soul left {name} truncated: expected a JSON document, got {format_count(len(data), 'byte')} "
                "that are not one.",
                "Write it to a temporary file, check each call, then rename that over it.",
                boots=(boot.name,),
                names=(name,),
            )
            yield Violation(evaluated_boot.purpose, "damage", finding)


def _is_json_document(data: bytes) -> bool:
    try:
        return isinstance(parse_json(data), dict | list)
    except StoreParseError:
        return False


def _is_equivalent_file(before: bytes | None, after: bytes | None) -> bool:
    """Return whether the contents are equal, as bytes or as JSON. Reformatted JSON has lost nothing."""
    if before == after:
        return True
    if not before or not after:
        return False
    try:
        return bool(parse_json(before) == parse_json(after))
    except StoreParseError:
        return False


def _find_type_mismatches(
    context: CheckContext, evaluated_boot: EvaluatedBoot, profile_cache: _ProfileCache
) -> Iterator[Violation]:
    """Yield a violation if the nodes that the boot created do not match the type profile of the initial store."""
    boot = evaluated_boot.boot
    initial_state = evaluated_boot.initial_state
    written_nodes = _list_written_nodes(boot, initial_state)
    if not written_nodes:
        return
    if initial_state.digest not in profile_cache:
        sample_nodes = _sample_reference_nodes(initial_state)
        profile_cache[initial_state.digest] = TypeProfile(sample_nodes, context.contract.store.volatile)
    changes = profile_cache[initial_state.digest].find_mismatches(written_nodes)
    if not changes:
        return
    fields = [field for change in changes for field in change.fields]
    losses = (ObservedLoss.from_change(change, "memory") for change in changes)
    finding = Finding(
        FindingCode.STORE_MISFIT,
        f"Nodes that the soul writes do not match the store's field types: {format_field_changes(context, fields)}.",
        "Check the order of the arguments to engram_node_full, in the soul's wrapper and in the runtime.",
        boots=(boot.name,),
        nodes=tuple(context.build_loss_record(loss, initial_state) for loss in losses),
        functions=_find_creation_stack(boot, changes),
        names=tuple(dict.fromkeys(field.name for field in fields)),
    )
    mismatches = frozenset((field.name, field.description) for field in fields)
    yield Violation(evaluated_boot.purpose, "damage", finding, mismatches)


def _find_creation_stack(boot: Boot, changes: Iterable[Change]) -> tuple[str, ...]:
    node_ids = {change.node["id"] for change in changes}
    return next((event.stack for event in boot.get_events(NodeCreated) if event.id in node_ids), ())


def _list_written_nodes(boot: Boot, initial_state: InitialState) -> list[Node]:
    """Return the nodes that `boot` created, without synthetic request values, which the soul did not choose."""
    if not boot.dumps:
        return []
    created_ids = {node["id"] for node in boot.created_nodes} - initial_state.node_ids
    synthetic_values = [name for request in boot.sent_requests for name in getattr(request.exchange.route, "names", ())]
    return [
        {field: value for field, value in node.items() if field == "id" or value not in synthetic_values}
        for node in filter_nodes_by_id(boot.dumps[-1].nodes, created_ids)
    ]


def _sample_reference_nodes(initial_state: InitialState) -> list[Node]:
    """Return a sample of the user's nodes, or else of the canaries. The soul's own genesis nodes are no reference."""
    nodes = initial_state.store.nodes
    sample = nodes[:: len(nodes) // _MAX_SAMPLE_NODE_COUNT + 1]
    if initial_state.is_private:
        user_nodes = [node for node in sample if node["id"] not in initial_state.canary_ids]
        if user_nodes:
            return user_nodes
    # The gate chose the encoding of the canaries' tags, so those are no reference either.
    return [node | {"tags": None} for node in sample if node["id"] in initial_state.canary_ids]


def _find_accumulating_counters(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    final_store = evaluated_boot.durability.final_store
    creation = next((event for event in boot.get_events(NodeCreated) if event.label == BOOT_COUNTER_LABEL), None)
    if not (final_store and creation):
        return
    max_count = max(len(_list_counter_ids(context, evaluated_boot.durability.initial_nodes)), 1)
    actual_count = len(_list_counter_ids(context, final_store.nodes))
    if actual_count > max_count:
        finding = Finding(
            FindingCode.STORE_COUNTERS_PILE_UP,
            f"A boot adds a {BOOT_COUNTER_LABEL} node without removing the previous one: "
            f"expected at most {max_count}, got {actual_count}.",
            "Forget the old counter, found by its exact label, when writing the new one.",
            boots=(boot.name,),
            functions=creation.stack,
        )
        yield Violation(evaluated_boot.purpose, "weakness", finding)


def _list_counter_ids(context: CheckContext, nodes: Iterable[Node]) -> list[str]:
    tombstone_format = context.witness_calibration.tombstone_format
    counters = (node for node in nodes if node.get("label") == BOOT_COUNTER_LABEL)
    return list(dict.fromkeys(node["id"] for node in counters if not tombstone_format.is_tombstoned(node)))


def _find_duplicate_counters(context: CheckContext, snapshot: InitialState) -> Iterator[Violation]:
    counter_ids = _list_counter_ids(context, snapshot.store.nodes)
    if len(counter_ids) <= 1:
        return
    finding = Finding(
        FindingCode.STORE_SEVERAL_COUNTERS,
        f"The {snapshot.name} already holds {format_count(len(counter_ids), 'boot counter')}, expected at most 1: "
        f"{format_list(counter_ids)}.",
        "Back the store up, and keep only the newest counter:\n"
        f'jq \'(.nodes | map(select(.label == "{BOOT_COUNTER_LABEL}")) | max_by(.created_at)) as $newest\n'
        f'    | .nodes |= map(select(.label != "{BOOT_COUNTER_LABEL}" or . == $newest))\' snapshot.json > clean.json',
        names=tuple(counter_ids),
    )
    yield Violation("ordinary", "damage", finding, snapshot.name)
