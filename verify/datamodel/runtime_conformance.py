"""The results of calling the runtime's builtins directly, without the soul's code."""

from msgspec import Struct

from verify.datamodel.events import TapEvent
from verify.datamodel.history import StoreDump
from verify.datamodel.trial import InitialState
from verify.datamodel.trial_kinds import TrialPurpose
from verify.runtime.nodes import Node
from verify.store.snapshot import Edge


class PositiveControl(Struct, frozen=True):
    """Deletions that the gate makes to verify that each witness detects a deletion."""

    error: str | None = None  # why the deletions could not be made
    nodes: tuple[Node, ...] = ()  # as seeded, with their ids
    unknown_id: str = ""  # an id that no node has, which is also passed to the forget builtin
    log_lines: tuple[tuple[str, str], ...] = ()  # each candidate line, with its stream
    events: tuple[TapEvent, ...] = ()
    # The ids in the saved store before and after the deletions; None if the store could not be read.
    saved_ids_before: frozenset[str] | None = None
    saved_ids_after: frozenset[str] | None = None
    # Each forgotten node that is still in the store, as saved before and after the deletion.
    remaining_node_pairs: tuple[tuple[Node, Node], ...] = ()


class ReloadResult(Struct, frozen=True):
    """A fresh runtime loads a store and saves it, then forgets ids that no node has and saves it again."""

    saved_dump: StoreDump
    # By id, each node as the runtime serialised it before the first save and after the load.
    node_json_pairs: dict[str, tuple[str, str]]
    forgotten_ids: tuple[str, ...]
    dump_after_forget: StoreDump


class SeedResult(Struct, frozen=True):
    """Canaries added to a store. `nodes` and `edges` are the expected values for the saved store."""

    base_state: InitialState
    purpose: TrialPurpose
    requested_count: int
    error: str | None = None  # why the builtins could not be called
    nodes: list[Node] = []  # each with its id, and every argument under its parameter's name
    edges: list[Edge] = []
    saved_dump: StoreDump | None = None
    reload_result: ReloadResult | None = None


class SearchCoverage(Struct, frozen=True):
    """The sampled memories that one search builtin returned, when queried with the rare words of each."""

    builtin: str
    store_node_count: int
    oldest_ids: frozenset[str]  # the ids at each end of the store
    newest_ids: frozenset[str]
    small_store_hit_ids: frozenset[str]  # the control
    full_store_hit_ids: frozenset[str]
    reloaded_store_hit_ids: frozenset[str]
