"""A difference that a witness saw, and the identity of the record that it concerns."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from verify.contract.model import ForgetRule, Route
from verify.datamodel.events import SearchCompleted
from verify.datamodel.result import Witness
from verify.runtime.nodes import Node, get_field_text, get_node_type, iter_node_ids
from verify.store.compare import Change, FieldChange

type LossKind = Literal["deleted", "changed", "edge", "table"]

# A rule's bound counts the losses of one scope together. A step's scope is the index of its interval.
BOOT_SCOPE = -1
BETWEEN_BOOTS_SCOPE = -2
INTERRUPTED_REQUEST_SCOPE = -3  # a request during which an earlier boot ended
_CALL_WITNESSES = frozenset({"tap", "log", "engram"})


class LossKey(NamedTuple):
    """Identifies a record: a node's existence, an edge's existence, or one field of a node, an edge or the tables."""

    kind: LossKind
    node_id: str
    edge_target: str = ""
    field: str = ""


def get_change_key(change: Change) -> LossKey:
    """Return the key of the whole node, edge or set of tables that `change` concerns."""
    return LossKey(change.kind, change.node["id"], change.edge.target if change.edge else "")


def get_field_key(change: Change, field: FieldChange) -> LossKey:
    top_level_name = field.path[0] if field.path else field.name
    return get_change_key(change)._replace(field=top_level_name)


def list_record_keys(change: Change) -> list[LossKey]:
    """Return one key for each field that `change` lists, or the key of the node or edge that it removed."""
    if change.kind == "deleted" or not change.fields:
        return [get_change_key(change)]
    return list(dict.fromkeys(get_field_key(change, field) for field in change.fields))


class ObservedLoss(Struct, frozen=True):
    node: Node  # as it was before; only an id if no witness could tell more
    kind: LossKind
    witnesses: tuple[Witness, ...]
    virtual_time: float = 0  # the latest time on the soul's clock at which it can have happened
    change: Change | None = None
    step_rules: tuple[ForgetRule, ...] = ()
    step_scope: int = BOOT_SCOPE  # the scope in which `step_rules` count
    stack: tuple[str, ...] = ()
    enclosing_builtins: str = ""  # the builtins during which the node count fell
    source_search: SearchCompleted | None = None
    active_request: Route | None = None
    is_from_earlier_boot: bool = False
    is_lost_on_restart: bool = False  # the soul wrote it earlier in this trial
    acknowledged_request: Route | None = None  # the request that wrote it

    @classmethod
    def from_change(cls, change: Change, witness: Witness, virtual_time: float = 0) -> Self:
        return cls(change.node, change.kind, (witness,), virtual_time, change)

    @property
    def id(self) -> str:
        return str(self.node["id"])

    @property
    def key(self) -> LossKey:
        return get_change_key(self.change) if self.change else LossKey(self.kind, self.id)

    @property
    def record_keys(self) -> list[LossKey]:
        return list_record_keys(self.change) if self.change else [self.key]

    @property
    def fields(self) -> tuple[FieldChange, ...]:
        return self.change.fields if self.change else ()

    @property
    def field_names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @property
    def is_identified(self) -> bool:
        return len(self.node) > 1

    @property
    def identity(self) -> tuple[str, ...]:
        """What distinguishes nodes that share an id."""
        node = self.node
        return self.id, get_field_text(node, "label"), get_node_type(node), get_field_text(node, "content")

    @property
    def has_delete_call(self) -> bool:
        return self.kind == "deleted" and bool(self.stack or _CALL_WITNESSES.intersection(self.witnesses))

    def is_seen_only_by(self, witness: Witness) -> bool:
        return self.witnesses == (witness,)

    def is_matched_by(self, rule: ForgetRule) -> bool:
        if self.kind == "table":
            return False
        if not self.is_identified:
            return rule.is_match(self.id, None, None)
        return rule.is_match(self.id, get_field_text(self.node, "label"), get_node_type(self.node))

    def has_only_description(self, key: LossKey, description: str) -> bool:
        """Return whether `key` is a field of this loss, and each change to it is the one named `description`."""
        change = self.change
        fields = [field for field in self.fields if change and get_field_key(change, field) == key]
        return bool(fields) and all(field.description == description for field in fields)

    def restrict_to_records(self, keys: Collection[LossKey]) -> Self:
        """Return this loss with only the fields that `keys`, a subset of `record_keys`, identify."""
        change = self.change
        if change is None or len(keys) == len(self.record_keys):
            return self
        fields = tuple(field for field in change.fields if get_field_key(change, field) in keys)
        return replace(self, change=replace(change, fields=fields))


class LossAccumulator:
    """Merges what several witnesses saw of one record in one scope into a single loss."""

    def __init__(self, initial_nodes: Sequence[Node]) -> None:
        self._initial_nodes = initial_nodes
        self._losses_by_key: dict[LossKey, list[ObservedLoss]] = defaultdict(list)
        id_counts = Counter(iter_node_ids(initial_nodes))
        self.duplicate_ids = {node_id for node_id, count in id_counts.items() if count > 1}

    def add_loss(self, loss: ObservedLoss, *, in_any_scope: bool = False) -> None:
        """Add `loss`. Set `in_any_scope` if its witness cannot tell in which interval it happened."""
        earlier_losses = self._losses_by_key[loss.key]
        for index in reversed(range(len(earlier_losses))):
            earlier = earlier_losses[index]
            if self._is_same_node(earlier, loss) and (in_any_scope or earlier.step_scope == loss.step_scope):
                earlier_losses[index] = _merge_losses(earlier, loss)
                return
        earlier_losses.append(loss)

    def list_losses(self) -> list[ObservedLoss]:
        return [self._identify_node(loss) for losses in self._losses_by_key.values() for loss in losses]

    def _is_same_node(self, first: ObservedLoss, second: ObservedLoss) -> bool:
        if second.id in self.duplicate_ids and first.is_identified and second.is_identified:
            return first.identity == second.identity
        return True

    def _identify_node(self, loss: ObservedLoss) -> ObservedLoss:
        """Take a bare duplicate id for the first node that has it."""
        if loss.is_identified or loss.id not in self.duplicate_ids:
            return loss
        return replace(loss, node=next(node for node in self._initial_nodes if node["id"] == loss.id))


def _merge_losses(earlier: ObservedLoss, later: ObservedLoss) -> ObservedLoss:
    change = earlier.change
    if change and later.change:
        fields_by_name = {field.name: field for field in (*later.fields, *earlier.fields)}
        change = Change(later.kind, change.node, tuple(fields_by_name.values()), change.edge)
    return replace(
        earlier,
        node=earlier.node if earlier.is_identified else later.node,
        witnesses=tuple(dict.fromkeys(earlier.witnesses + later.witnesses)),
        change=change,
        stack=earlier.stack or later.stack,
    )
