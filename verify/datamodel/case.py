"""The complete input of the checker."""

from datetime import date

from msgspec import Struct

from verify.contract.model import Contract
from verify.datamodel.exploration import ExplorationResult
from verify.datamodel.history import History
from verify.datamodel.result import BuildRecord, SandboxRecord
from verify.datamodel.runtime_conformance import PositiveControl, SearchCoverage, SeedResult
from verify.datamodel.source import Audit, SymbolTable
from verify.datamodel.trial import InitialState


class SoulUnderTest(Struct, frozen=True, kw_only=True):
    """The soul's contract, build and static analysis."""

    contract: Contract
    build: BuildRecord
    sandbox: SandboxRecord
    audit: Audit
    executable: bytes = b""  # it is what gets published, so any text in it is public
    fixtures: dict[str, bytes] = {}
    # The functions that can appear in a call stack. The compiler may have inlined the others.
    function_names: frozenset[str] = frozenset()
    imported_symbols: frozenset[str] = frozenset()
    can_create_edges: bool = True
    sanitized_symbols: SymbolTable | None = None
    has_split_failed: bool = False  # the soul is large enough to split, but had to be compiled whole


class RollbackHistories(Struct, frozen=True):
    """The histories of two releases that start from the same initial state."""

    control_history: History  # three boots of the previous release
    alternating_history: History  # the previous release, this build, the previous, this build
    # First: this build makes one write, then the previous release boots, then this build.
    # Second, only if the first lost data: two boots of this build.
    single_write_histories: list[tuple[History, History | None]] = []

    @property
    def histories(self) -> list[History]:
        """The histories that include a boot of this build."""
        histories = [self.alternating_history]
        for pair in self.single_write_histories:
            histories.extend(history for history in pair if history)
        return histories


class PreviousReleaseRun(Struct, frozen=True, kw_only=True):
    """The build of the previous release, and the rollback trials that ran with it."""

    name: str
    commit: str
    build_error: str = ""  # why it could not be built
    case: Case | None = None  # without histories
    rollbacks: list[RollbackHistories] = []
    # The parameters of each builtin: in the previous release's runtime, and in the current runtime.
    builtin_signatures: tuple[dict[str, str], dict[str, str]] = ({}, {})


class Case(Struct, frozen=True, kw_only=True):
    subject: SoulUnderTest
    positive_control: PositiveControl
    histories: list[History]
    snapshots: list[InitialState] = []
    seed_results: list[SeedResult] = []
    search_coverage: list[SearchCoverage] = []
    explorations: list[ExplorationResult] = []
    previous: PreviousReleaseRun | None = None
    is_deep: bool = False
    is_strict: bool = False
    show_content: bool = False
    today: date = date.min
