"""A mock of the separate engram server. It serves a copy of the store, and records the soul's changes to it."""

import time
from collections.abc import Callable, Collection
from http import HTTPStatus
from itertools import count
from typing import Any

from verify.runtime.nodes import EDGE_ENDPOINT_KEYS, Node, get_field_text
from verify.services.interface import ServiceRequest, ServiceResponse
from verify.store.compare import Change, compare_stores
from verify.store.snapshot import Edge, Store

_DEFAULT_SEARCH_LIMIT = 20
_GENERATED_ID_PREFIX = "engram-mock-"
_WRITE_METHODS = ("POST", "PUT", "PATCH")
_COLLECTIONS_WITH_BODY = ("nodes", "edges", "search", "strengthen", "save")
_NODE_COLLECTIONS = ("nodes", "search", "neighbors")
_OK_RESPONSE = ServiceResponse.from_json({"ok": True})

type _Parameters = dict[str, Any]


class MockEngramServer:
    def __init__(self, store: Store, volatile_fields: Collection[str], clock: Callable[[], float]) -> None:
        self._nodes = {node["id"]: node for node in store.nodes}
        self._edges = list(store.edges)
        self._tables = store.tables
        self._volatile_fields = volatile_fields
        self._clock = clock
        self._changes: list[Change] = []
        self._listings: list[tuple[float, list[Node]]] = []  # the monotonic time and the nodes of each listed page
        self.created_nodes: list[Node] = []
        self.request_count = 0
        # True for a soul that stores its memories here, and False for one that only sends telemetry.
        self.has_requested_nodes = False

    @property
    def store(self) -> Store:
        """The server's current contents."""
        return Store(list(self._nodes.values()), list(self._edges), self._tables)

    def get_nodes_listed_between(self, start: float, end: float) -> dict[str, Node]:
        """Return each node as last listed between the monotonic times `start` and `end`. The server spans boots."""
        nodes_by_id: dict[str, Node] = {}
        for listing_time, page in self._listings:
            if start <= listing_time < end:
                nodes_by_id.update({node["id"]: node for node in page})
        return nodes_by_id

    def drain_changes(self) -> list[Change]:
        """Return the deletions and overwrites since the last call."""
        changes = self._changes
        self._changes = []
        return changes

    def __call__(self, request: ServiceRequest) -> ServiceResponse | None:
        self.request_count += 1
        parameters = request.parameters
        parameters.pop("_auth", None)  # a secret, which is not part of a node or an edge
        collection, _, node_id = request.path.removeprefix("/api/").partition("/")
        if "/" in node_id and request.method != "GET":
            return None  # an action on a node, such as .../delete, whose effect the gate could not check
        self.has_requested_nodes |= collection in _NODE_COLLECTIONS
        if _has_invalid_body(request, collection):
            return ServiceResponse.from_json({"error": "the request body is not a JSON object"}, HTTPStatus.BAD_REQUEST)
        if request.path == "/health":
            return self._handle_get("health", node_id, parameters) if request.method == "GET" else None
        if request.method == "GET":
            return self._handle_get(collection, node_id, parameters)
        if collection == "nodes":
            return self._handle_node_change(request.method, node_id, parameters)
        if request.method == "POST" and not node_id:
            return self._handle_post(collection, parameters)
        return None

    def _handle_get(self, collection: str, node_id: str, parameters: _Parameters) -> ServiceResponse | None:
        match collection, node_id:
            case "health", "":
                return ServiceResponse.from_json({"status": "ok"})
            case "stats", "":
                return ServiceResponse.from_json({"node_count": len(self._nodes), "edge_count": len(self._edges)})
            case "nodes", "":
                return self._list_nodes(parameters)
            case "edges", "":
                return self._list_edges(parameters)
            case "nodes", _:
                return self._get_node(node_id)
            case "neighbors", _:
                return self._list_neighbors(node_id)
            case "search", "":
                return self._search_nodes(parameters)
        return None

    def _handle_node_change(self, method: str, node_id: str, parameters: _Parameters) -> ServiceResponse | None:
        if method == "DELETE" and node_id:
            self._delete_node(node_id)
            return _OK_RESPONSE
        is_unknown_action = method == "POST" and node_id and node_id not in self._nodes
        if method not in _WRITE_METHODS or is_unknown_action:
            return None
        requested_id = node_id or get_field_text(parameters, "id")
        written_id = self._write_node(requested_id, parameters, is_replacement=method == "PUT")
        return ServiceResponse.from_json({"id": written_id})

    def _handle_post(self, collection: str, parameters: _Parameters) -> ServiceResponse | None:
        match collection:
            case "search":
                return self._search_nodes(parameters)
            case "edges":
                return self._add_edge(parameters)
            case "strengthen" | "save":
                return _OK_RESPONSE
        return None

    def _list_nodes(self, parameters: _Parameters) -> ServiceResponse:
        page = _select_page(list(self._nodes.values()), parameters, len(self._nodes))
        self._listings.append((time.monotonic(), page))
        return ServiceResponse.from_json(page)

    def _list_edges(self, parameters: _Parameters) -> ServiceResponse:
        edges = [{"from_id": edge.source, "to_id": edge.target, **edge.fields} for edge in self._edges]
        return ServiceResponse.from_json(_select_page(edges, parameters, len(edges)))

    def _get_node(self, node_id: str) -> ServiceResponse:
        if node_id not in self._nodes:
            return ServiceResponse.from_json({"error": "not found"}, HTTPStatus.NOT_FOUND)
        return ServiceResponse.from_json(self._nodes[node_id])

    def _list_neighbors(self, node_id: str) -> ServiceResponse:
        neighbor_ids = [edge.target for edge in self._edges if edge.source == node_id]
        neighbor_ids += [edge.source for edge in self._edges if edge.target == node_id]
        neighbors = [self._nodes[neighbor_id] for neighbor_id in neighbor_ids if neighbor_id in self._nodes]
        return ServiceResponse.from_json(neighbors)

    def _search_nodes(self, parameters: _Parameters) -> ServiceResponse:
        query = (get_field_text(parameters, "q") or get_field_text(parameters, "query")).lower()
        matches = [node for node in self._nodes.values() if query in _get_searchable_text(node)]
        return ServiceResponse.from_json(_select_page(matches, parameters, _DEFAULT_SEARCH_LIMIT))

    def _add_edge(self, parameters: _Parameters) -> ServiceResponse | None:
        endpoint_keys = next((keys for keys in EDGE_ENDPOINT_KEYS if set(keys) <= parameters.keys()), None)
        if not endpoint_keys:
            return None
        source_key, target_key = endpoint_keys
        fields = {key: value for key, value in parameters.items() if key not in endpoint_keys}
        self._edges.append(Edge(get_field_text(parameters, source_key), get_field_text(parameters, target_key), fields))
        return _OK_RESPONSE

    def _delete_node(self, node_id: str) -> None:
        if node := self._nodes.pop(node_id, None):
            self._changes.append(Change("deleted", node))
            self._edges = [edge for edge in self._edges if node_id not in (edge.source, edge.target)]

    def _write_node(self, node_id: str, fields: Node, *, is_replacement: bool) -> str:
        """Create or update the node `node_id`, and return its id. An empty `node_id` creates a node with a new id."""
        node_id = node_id or self._generate_node_id()
        old_node = self._nodes.get(node_id)
        created_at = (old_node or {}).get("created_at", int(self._clock() * 1000))
        retained_fields = {"created_at": created_at} if old_node is None or is_replacement else old_node
        new_node = {**retained_fields, **fields, "id": node_id}
        self._nodes[node_id] = new_node
        if old_node is None:
            self.created_nodes.append(new_node)
        else:
            self._changes += compare_stores(Store([old_node]), Store([new_node]), self._volatile_fields)
        return node_id

    def _generate_node_id(self) -> str:
        """Return an unused id. The store may contain ids that an earlier mock server generated."""
        candidate_ids = (f"{_GENERATED_ID_PREFIX}{number}" for number in count(len(self.created_nodes) + 1))
        return next(node_id for node_id in candidate_ids if node_id not in self._nodes)


def _has_invalid_body(request: ServiceRequest, collection: str) -> bool:
    """Return whether the route reads its body and cannot parse it. A DELETE takes effect whatever its body is."""
    if request.method not in _WRITE_METHODS or collection not in _COLLECTIONS_WITH_BODY:
        return False
    if not request.body.strip():
        return collection in ("nodes", "edges")
    return request.json_object is None


def _get_searchable_text(node: Node) -> str:
    return f"{get_field_text(node, 'label')}\n{get_field_text(node, 'content')}".lower()


def _select_page[Item](items: list[Item], parameters: _Parameters, default_limit: int) -> list[Item]:
    offset = _parse_count(parameters, "offset", default=0)
    limit = _parse_count(parameters, "limit", default=default_limit)
    return items[offset : offset + limit]


def _parse_count(parameters: _Parameters, key: str, default: int) -> int:
    text = get_field_text(parameters, key)
    return int(text) if text.isdecimal() else default
