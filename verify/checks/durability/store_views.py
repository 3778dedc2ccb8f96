"""The last known contents of memory and of the store's file, from boot to boot of one history."""

from collections.abc import Collection, Sequence

from verify.checks.durability.observed_losses import LossKey, ObservedLoss, list_record_keys
from verify.datamodel.history import Boot
from verify.datamodel.trial import InitialState
from verify.runtime.nodes import Node, filter_nodes_by_id, iter_node_ids
from verify.store.compare import Change, compare_stores, find_unshared_records
from verify.store.snapshot import Store


def add_missing_nodes(store: Store, nodes: Sequence[Node]) -> Store:
    """Return `store` with those of `nodes` whose ids it lacks."""
    candidates = nodes
    if len(nodes) * 2 > len(store.nodes):  # two dumps of one store share most of their objects
        candidates = find_unshared_records(list(nodes), store.nodes)
    present_ids = set(iter_node_ids(filter_nodes_by_id(store.nodes, set(iter_node_ids(candidates)))))
    missing_nodes = [node for node in candidates if node["id"] not in present_ids]
    return Store([*store.nodes, *missing_nodes], store.edges, store.tables) if missing_nodes else store


class StoreViews:
    def __init__(self, initial_state: InitialState) -> None:
        self._start_time = initial_state.start_time
        self._elapsed_seconds = 0.0
        self._volatile_fields: Collection[str] = ()
        self._lost_keys_cache: dict[tuple[int, int], tuple[Store, Store, set[LossKey]]] = {}
        self.memory = initial_state.store  # the last dump, with whatever else was saved or is yet to be loaded
        self.unverified_memories: list[Store] = []  # earlier values of `memory`, since the last fault-free load
        self.loaded = initial_state.store  # every node that a boot has found in the home
        self.disk = initial_state.store  # the last readable contents of the store's file
        self.disk_digest = initial_state.digest
        self.known_nodes: dict[str, Node] = {}  # deleted nodes too, since a deletion that was never saved is undone

    def start_boot(self, boot: Boot, volatile_fields: Collection[str]) -> None:
        self._elapsed_seconds = max(self._elapsed_seconds, abs(boot.end_time - self._start_time))
        self._volatile_fields = volatile_fields
        self._lost_keys_cache.clear()
        # Of nodes that share an id, the first wins.
        self.known_nodes |= {node["id"]: node for node in (*boot.created_nodes, *reversed(self.memory.nodes))}

    def find_changes(self, before: Store, after: Store, *, exact: bool = False) -> list[Change]:
        """Return what `after` lost against `before`. With `exact`, any changed number counts."""
        if before is after:
            return []
        return compare_stores(before, after, self._volatile_fields, exact, 0 if exact else self._elapsed_seconds)

    def find_lost_keys(self, before: Store, after: Store) -> set[LossKey]:
        """Return the keys of the records that `after` lost against `before`."""
        cache_key = (id(before), id(after))
        if cache_key not in self._lost_keys_cache:
            keys = {key for change in self.find_changes(before, after) for key in list_record_keys(change)}
            self._lost_keys_cache[cache_key] = (before, after, keys)  # the references keep both ids unique
        return self._lost_keys_cache[cache_key][2]

    def is_persisted_record_lost(self, key: LossKey, memory: Store) -> bool:
        """Return whether `memory` lacks a value of `key` that a boot has loaded or the store's file has held."""
        return key in self.find_lost_keys(self.disk, memory) or key in self.find_lost_keys(self.loaded, memory)

    def has_new_disk_contents(self, boot: Boot) -> bool:
        return boot.disk_dump.store is not None and boot.disk_dump.digest != self.disk_digest

    def update_memory(self, boot: Boot, last_dump: Store, deferred_losses: Sequence[ObservedLoss]) -> None:
        """`deferred_losses` were missing in a boot with an injected fault, and are still expected in the next."""
        unloaded_nodes = [loss.node for loss in deferred_losses if loss.kind == "deleted"]
        first_dump = boot.dumps[0]
        self.unverified_memories = [*self.unverified_memories, self.memory] if boot.injected_fault_names else []
        present_ids = set(iter_node_ids([*first_dump.nodes, *unloaded_nodes])) - set(iter_node_ids(boot.created_nodes))
        self.loaded = add_missing_nodes(self.loaded, filter_nodes_by_id(self.memory.nodes, present_ids))
        expected = (
            _restore_values(last_dump, first_dump, self.memory, deferred_losses) if deferred_losses else last_dump
        )
        self.memory = add_missing_nodes(expected, unloaded_nodes)

    def update_disk(self, boot: Boot) -> None:
        if boot.disk_dump.store is not None and self.has_new_disk_contents(boot):
            self.disk = boot.disk_dump.store
            self.memory = add_missing_nodes(self.memory, self.disk.nodes)
        self.disk_digest = boot.disk_dump.digest


def _restore_values(last_dump: Store, first_dump: Store, original: Store, losses: Sequence[ObservedLoss]) -> Store:
    """Return `last_dump` with the fields, edges and tables of `losses` as `original` had them."""
    node_losses = {loss.id: loss for loss in losses if loss.kind == "changed"}
    loaded_nodes = {node["id"]: node for node in filter_nodes_by_id(first_dump.nodes, set(node_losses))}
    nodes = list(last_dump.nodes)
    for index, node in enumerate(nodes):
        if node["id"] in loaded_nodes:
            loss = node_losses[node["id"]]
            nodes[index] = _restore_fields(node, loaded_nodes[node["id"]], loss.node, loss)
    edges = list(last_dump.edges)
    tables = last_dump.tables
    for loss in losses:
        if loss.change and loss.change.edge and _is_edge_unchanged_since_load(loss.change, last_dump):
            edges.append(loss.change.edge)
        elif loss.kind == "table":
            tables = _restore_fields(tables, first_dump.tables, original.tables, loss)
    return Store(nodes, edges, tables)


def _is_edge_unchanged_since_load(change: Change, last_dump: Store) -> bool:
    return change.after is None or any(edge.fields == change.after for edge in last_dump.edges)


def _restore_fields(record: Node, loaded_record: Node, original_record: Node, loss: ObservedLoss) -> Node:
    """Restore the fields that `loss` lists, except those that the boot has changed since it loaded `record`."""
    names = [key.field for key in loss.record_keys if record.get(key.field) == loaded_record.get(key.field)]
    return record | {name: original_record[name] for name in names if name in original_record}
