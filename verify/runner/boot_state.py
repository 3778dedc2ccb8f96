"""The inputs and the mutable state of one boot."""

from collections.abc import Callable

from msgspec import Struct

from verify.datamodel.history import HttpExchange
from verify.datamodel.trial import BeginStep, Start, Trial
from verify.runner.home_directory import HomeDirectory
from verify.runner.mock_services import MockServices
from verify.runner.soul_build import SoulBuild


class BootConfig(Struct, frozen=True, kw_only=True):
    """Everything that must be known before the process starts."""

    soul_build: SoulBuild
    trial: Trial
    start: Start
    home_directory: HomeDirectory
    mock_services: MockServices
    initial_wall_clock_time: float
    clock_setback_seconds: float
    pending_steps: tuple[BeginStep, ...]  # their faults are armed before the process starts
    launch_second_instance: Callable[[], None]
    is_second_instance: bool

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.trial.name, self.start.name)))


class BootState(Struct, kw_only=True):
    """The values that a `BootSession` writes and its `BootRecorder` reads. `Boot` documents those of the same name."""

    launch_time: float  # on the real monotonic clock
    # The mock services outlive a boot. These are the indexes of this boot's first entries in their lists.
    first_unanswered_request_index: int
    first_created_node_index: int
    clock_setback_seconds: float
    ready_at_ns: int = 0
    not_ready_reason: str = "no readiness request was sent"
    running_sha256: str | None = None
    window_start_seconds: float = 0.0  # the virtual clock's `elapsed_seconds` when the soul became ready
    requested_window_seconds: float = 0.0
    wall_clock_step_seconds: float = 0.0
    is_window_skipped: bool = False
    has_probed_routes: bool = False
    route_probes: list[HttpExchange] = []
    unknown_path_probes: list[HttpExchange] = []
