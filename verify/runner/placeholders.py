"""The placeholder values that are defined at the start of every scenario."""

from collections import Counter

from verify.contract.model import Contract
from verify.contract.values import AWKWARD_TEXT_PLACEHOLDER, LINKED_CANARY_PLACEHOLDERS, LONG_TEXT_PLACEHOLDER
from verify.datamodel.trial import InitialState

_LONG_TEXT_WORD_COUNT = 8000
# Taking every third linked canary gives nodes that are not adjacent, and alternates sources and targets.
_LINKED_CANARY_STRIDE = 3
_CANARY_SEARCH_NODE_COUNT = 1000  # canaries are added last, so only the end of a large store is searched
_TEXT_PLACEHOLDERS = {
    LONG_TEXT_PLACEHOLDER: " ".join(f"word{number}" for number in range(_LONG_TEXT_WORD_COUNT)),
    AWKWARD_TEXT_PLACEHOLDER: "She wrote \"C:\\new\\table\\\",\t100%s & <b>{['né 記憶 🌱\u2028']}</b>\nand \\u0041\\",
}


def build_initial_placeholders(contract: Contract, initial_state: InitialState) -> dict[str, str]:
    canary_ids = select_linked_canary_ids(contract, initial_state)
    return _TEXT_PLACEHOLDERS | dict(zip(LINKED_CANARY_PLACEHOLDERS, canary_ids, strict=False))


def select_linked_canary_ids(contract: Contract, initial_state: InitialState) -> list[str]:
    """Return the canaries for the linked placeholders, chosen the same way in any store. Those with edges are first."""
    inner_ids = _list_inner_canary_ids(contract, initial_state)
    note_ids = [
        node["id"]
        for node in initial_state.store.nodes[-_CANARY_SEARCH_NODE_COUNT:]
        if node["id"] in initial_state.canary_ids and node.get("label") == "note"
    ]
    ordered_ids = dict.fromkeys([*inner_ids[::_LINKED_CANARY_STRIDE], *inner_ids, *note_ids])
    return list(ordered_ids)[: len(LINKED_CANARY_PLACEHOLDERS)]


def _list_inner_canary_ids(contract: Contract, initial_state: InitialState) -> list[str]:
    """Return the ids of the nodes that have more than one canary edge and match no forget rule."""
    if not initial_state.canary_ids:
        return []
    degree_by_id: Counter[str] = Counter()
    for edge in initial_state.store.edges:
        if edge.source in initial_state.canary_ids:
            degree_by_id.update((edge.source, edge.target))
    if not degree_by_id:
        return []
    return [
        node["id"]
        for node in initial_state.store.nodes
        if degree_by_id[node["id"]] > 1 and not contract.has_matching_forget_rule(node)
    ]
