"""Set up mocks for the services that a contract declares."""

from collections.abc import Callable, Iterable
from functools import cache

from verify.contract.model import Contract, EmbedderTable
from verify.contract.values import LOOPBACK_HOST, Address, normalize_address, parse_address
from verify.services.embedder import EmbedFunction, MockEmbeddingServer, create_worst_case_embedder
from verify.services.engram import MockEngramServer
from verify.services.interface import ServiceHandler
from verify.services.router import ServiceRouter, create_stub_handler
from verify.store.snapshot import Store


class MockServices:
    def __init__(
        self,
        contract: Contract,
        store: Store,
        clock: Callable[[], float],
        answer_offline: bool = False,
        embed: EmbedFunction | None = None,
        model_name_candidates: Iterable[str] = (),
        *,
        override_handlers: Iterable[tuple[Address, ServiceHandler]] = (),
        fallback_handlers: Iterable[tuple[Address, ServiceHandler]] = (),
        engram: MockEngramServer | None = None,
    ) -> None:
        """Create the mocks, and a router that tries `override_handlers` first and `fallback_handlers` last.

        With `answer_offline`, the embedder and the engram server also answer at each offline address. The embedder
        searches `model_name_candidates` for the soul's model. `engram` is a running server to reuse.
        """
        services = contract.services
        offline_addresses = list(map(parse_address, services.offline)) if answer_offline else []
        self.engram: MockEngramServer | None = None
        if services.engram or answer_offline:
            self.engram = engram or MockEngramServer(store, contract.store.volatile, clock)
        self._embedder: MockEmbeddingServer | None = None
        if services.embedder or offline_addresses:
            self._embedder = MockEmbeddingServer(embed or _create_lazy_embedder(contract, store), model_name_candidates)
        self.router = ServiceRouter()
        declared_handlers = self._list_declared_handlers(contract, offline_addresses)
        for address, handler in (*override_handlers, *declared_handlers, *fallback_handlers):
            self.router.add_service(address, handler)

    @property
    def has_queried_embedder(self) -> bool:
        """Whether any request reached the embedder, even one for its list of models."""
        return bool(self._embedder and self._embedder.has_received_request)

    @property
    def served_vector_count(self) -> int:
        return self._embedder.served_vector_count if self._embedder else 0

    def _list_declared_handlers(
        self, contract: Contract, offline_addresses: list[Address]
    ) -> list[tuple[Address, ServiceHandler]]:
        services = contract.services
        handlers = [(normalize_address(stub.host, stub.port), create_stub_handler(stub)) for stub in services.stub]
        for table, server in ((services.embedder, self._embedder), (services.engram, self.engram)):
            if not server:
                continue
            if table:
                handlers.append((Address(LOOPBACK_HOST, table.port), server))
            handlers.extend((address, server) for address in offline_addresses)
        return handlers


def _create_lazy_embedder(contract: Contract, store: Store) -> EmbedFunction:
    """Return a worst-case embedder that is built on first use: that reads every vector, and most boots never embed."""

    @cache
    def get_embedder() -> EmbedFunction:
        dimensions = (contract.services.embedder or EmbedderTable()).dimensions
        return create_worst_case_embedder(dimensions, store, contract.has_matching_forget_rule)

    return lambda text: get_embedder()(text)
