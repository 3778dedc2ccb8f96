"""Check that the runtime, with no soul code, keeps what it is given."""

import re
from collections.abc import Iterator, Sequence

from verify.base.text import format_count
from verify.checks.context import CheckContext
from verify.checks.durability.calibration import parse_node_json
from verify.checks.durability.observed_losses import LossKey, ObservedLoss
from verify.checks.properties.seeded_values import find_misstored_values
from verify.checks.reporting.loss_messages import format_field_changes
from verify.checks.suppressions import SuppressionReason
from verify.checks.violations import Violation, ViolationKind
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding
from verify.datamodel.runtime_conformance import ReloadResult, SearchCoverage, SeedResult
from verify.runtime.builtins import CREATE_NODE_BUILTIN, FORGET_BUILTIN, LOAD_BUILTIN, SAVE_BUILTIN
from verify.store.compare import Change, FieldChange, compare_stores
from verify.store.numeric_anomalies import VECTOR_RECOMPUTED
from verify.store.snapshot import Store

_SAVE_REMEDY = f"Fix {CREATE_NODE_BUILTIN}, {LOAD_BUILTIN} or {SAVE_BUILTIN}: what is written must be saved whole."
_FORGET_REMEDY = f"Make {FORGET_BUILTIN} compare the whole id, and do nothing if no node has it."
_SEEDING_REMEDY = (
    f"The gate needs working {CREATE_NODE_BUILTIN}, {FORGET_BUILTIN}, {LOAD_BUILTIN} and {SAVE_BUILTIN} builtins, "
    "and a store of JSON or JSON Lines."
)
_NUMBER_CHARACTERS = re.compile(r"[\d.]")


def find_runtime_violations(context: CheckContext) -> Iterator[Violation]:
    for seed_result in context.case.seed_results:
        yield from _SeedCheck(context, seed_result).find_violations()
    for coverage in context.case.search_coverage:
        if violation := _check_search_coverage(coverage):
            yield violation


def is_opaque_store_format(seed_result: SeedResult) -> bool:
    """Return whether the runtime saved in a format that the gate cannot parse, and loaded every canary from it."""
    dump = seed_result.saved_dump
    reload_result = seed_result.reload_result
    if not (dump and dump.store is None and reload_result and reload_result.node_json_pairs):
        return False
    is_truncated = dump.is_corrupt and not bytes(dump.data or b"").rstrip().endswith((b"}", b"]"))
    return not is_truncated and not any(_compare_printed_nodes(seed_result, reload_result))


class _SeedCheck:
    """Checks one run in which the runtime loaded a store, created canaries, saved, and loaded again."""

    def __init__(self, context: CheckContext, seed_result: SeedResult) -> None:
        self._context = context
        self._seed_result = seed_result
        self._volatile_fields = context.contract.store.volatile
        self._log = context.create_suppression_log(f"the runtime alone on the {seed_result.base_state.name} store")

    def find_violations(self) -> Iterator[Violation]:
        yield from self._check_first_save()
        if self._seed_result.saved_dump and self._seed_result.reload_result:
            yield from self._check_reload(self._seed_result.saved_dump.store, self._seed_result.reload_result)

    def _check_first_save(self) -> Iterator[Violation]:
        seed_result = self._seed_result
        dump = seed_result.saved_dump
        if dump and dump.is_corrupt and not is_opaque_store_format(seed_result):
            message = f"What {SAVE_BUILTIN} writes cannot be read: {dump.error}."
            yield self._build_violation(
                "unreadable", Finding(FindingCode.STORE_UNREADABLE, message, _SAVE_REMEDY), SAVE_BUILTIN
            )
        elif seed_result.error or not (dump and dump.store):
            reason = seed_result.error or f"the gate cannot read what {SAVE_BUILTIN} writes"
            finding = Finding(FindingCode.WITNESS_NO_CANARIES, f"No canary could be seeded: {reason}.", _SEEDING_REMEDY)
            yield self._build_violation("blind", finding, reason)
        else:
            losses = _build_losses(find_misstored_values(seed_result, dump.store))
            yield from self._report_losses(losses, "The runtime did not save memories as they were given to it")
            yield from self._check_loaded_store(dump.store)

    def _check_loaded_store(self, saved_store: Store) -> Iterator[Violation]:
        base_state = self._seed_result.base_state
        losses = _build_losses(compare_stores(base_state.store, saved_store, self._volatile_fields, exact=True))
        # A load may embed with a new model. It must then give the same vectors again, which the reload shows.
        losses = self._log.exclude_records(losses, SuppressionReason.VECTOR_RECOMPUTED_AT_LOAD, _is_recomputed_vector)
        summary = f"A load and a save of the {base_state.name} store, with no soul code, lost data"
        yield from self._report_losses(losses, summary, snapshot_file=base_state.snapshot_file)

    def _check_reload(self, saved_store: Store | None, reload_result: ReloadResult) -> Iterator[Violation]:
        reloaded_store = reload_result.saved_dump.store
        if saved_store and reloaded_store:
            changes = compare_stores(saved_store, reloaded_store, self._volatile_fields, exact=True)
        else:
            changes = list(_compare_printed_nodes(self._seed_result, reload_result))
        yield from self._report_losses(_build_losses(changes), "A save and a load, with no soul code, lost data")

        if reloaded_store and reload_result.dump_after_forget.store:
            changes = compare_stores(reloaded_store, reload_result.dump_after_forget.store, self._volatile_fields)
            keeps_tables = _keeps_every_table(reloaded_store, reload_result.dump_after_forget.store)
            losses = self._log.exclude_losses(
                _build_losses(changes),
                SuppressionReason.TABLE_UPDATED_BY_FORGET,
                lambda loss: loss.kind == "table" and keeps_tables,
            )
            summary = f"{FORGET_BUILTIN} of an empty, unknown or partial id deleted memories"
            yield from self._report_losses(losses, summary, FindingCode.FORGET_INEXACT, _FORGET_REMEDY)

    def _report_losses(
        self,
        losses: Sequence[ObservedLoss],
        summary: str,
        code: FindingCode = FindingCode.STORE_NOT_SAVED,
        remedy: str = _SAVE_REMEDY,
        snapshot_file: str = "",
    ) -> Iterator[Violation]:
        losses = self._log.exclude_losses(losses, SuppressionReason.EXPENDABLE_AT_LOAD, self._is_expendable)
        if not losses:
            return
        state = self._seed_result.base_state.copy_with_canaries(node["id"] for node in self._seed_result.nodes)
        records = tuple(self._context.build_loss_record(loss, state) for loss in losses if loss.kind != "table")
        fields = [field for loss in losses for field in loss.fields]
        removals = _describe_removals(losses)
        description = "; ".join(filter(None, (*removals, format_field_changes(self._context, fields))))
        names = tuple(dict.fromkeys(field.name for field in fields))
        finding = Finding(code, f"{summary}: {description}.", remedy, nodes=records, names=names)
        detail = (summary, removals, frozenset(field.description for field in fields))
        yield Violation(self._seed_result.purpose, "vanished", finding, detail, snapshot_file)

    def _build_violation(self, kind: ViolationKind, finding: Finding, reason: str) -> Violation:
        return Violation(self._seed_result.purpose, kind, finding, detail=reason)

    def _is_expendable(self, loss: ObservedLoss) -> bool:
        """A load may prune what a forget rule matches, or what is marked as deleted. The boots check the bounds."""
        if loss.kind != "deleted":
            return False
        is_marked = self._context.witness_calibration.tombstone_format.is_tombstoned(loss.node)
        return is_marked or self._context.contract.has_matching_forget_rule(loss.node)


def _keeps_every_table(before: Store, after: Store) -> bool:
    """Return whether each top-level list or object that has entries in `before` still has some in `after`."""
    names = [name for name, table in before.tables.items() if table and isinstance(table, list | dict)]
    return all(after.tables.get(name) for name in names)


def _build_losses(changes: Sequence[Change]) -> list[ObservedLoss]:
    return [ObservedLoss.from_change(change, "disk") for change in changes]


def _is_recomputed_vector(loss: ObservedLoss, key: LossKey) -> bool:
    return loss.has_only_description(key, VECTOR_RECOMPUTED)


def _describe_removals(losses: Sequence[ObservedLoss]) -> tuple[str, ...]:
    kinds = [loss.kind for loss in losses if not loss.fields]
    descriptions = []
    if node_count := kinds.count("deleted"):
        descriptions.append(f"{format_count(node_count, 'memory', 'memories')} gone")
    if edge_count := kinds.count("edge"):
        descriptions.append(f"{format_count(edge_count, 'edge')} gone")
    return tuple(descriptions)


def _compare_printed_nodes(seed_result: SeedResult, reload_result: ReloadResult) -> Iterator[Change]:
    """Where the gate cannot parse the store, the runtime's own printing of a node shows whether it was kept."""
    for node in seed_result.nodes:
        text_before, text_after = reload_result.node_json_pairs.get(node["id"], ("", ""))
        node_before = parse_node_json(text_before)
        node_after = parse_node_json(text_after)
        if node_before and node_after:
            yield from compare_stores(Store([node_before]), Store([node_after]))
        elif _NUMBER_CHARACTERS.sub("", text_before) != _NUMBER_CHARACTERS.sub("", text_after):
            yield Change("changed", node, (FieldChange("content", "changed"),))


def _check_search_coverage(coverage: SearchCoverage) -> Violation | None:
    """Compare against a control. A search that misses both ends of the store is only weak."""
    hit_ids = coverage.full_store_hit_ids
    store = f"a store of {coverage.store_node_count:,} nodes"
    ids_by_end = {"oldest": coverage.oldest_ids, "newest": coverage.newest_ids}
    found_ends = [end for end, node_ids in ids_by_end.items() if node_ids <= hit_ids]
    missed_ends = [end for end, node_ids in ids_by_end.items() if node_ids.isdisjoint(hit_ids)]
    if found_ends and missed_ends and coverage.oldest_ids <= coverage.small_store_hit_ids:
        message = (
            f"In {store}, {coverage.builtin} finds the {found_ends[0]} memories and none of the {missed_ends[0]}. "
            "In a small store it finds such memories."
        )
        return _build_search_violation(coverage, message, f"Search the whole store, not its {found_ends[0]} part.")
    if any(ids_by_end[end].isdisjoint(coverage.reloaded_store_hit_ids) for end in found_ends):
        message = f"After a save and a load of {store}, {coverage.builtin} misses memories that it found before."
        return _build_search_violation(coverage, message, f"Make {LOAD_BUILTIN} rebuild whatever the search reads.")
    return None


def _build_search_violation(coverage: SearchCoverage, message: str, remedy: str) -> Violation:
    finding = Finding(FindingCode.STORE_UNREACHABLE, message, remedy, names=(coverage.builtin,))
    return Violation("ordinary", "vanished", finding, detail=coverage.store_node_count)
