"""The routes that exploration discovered. The effects of its requests are in their histories."""

from msgspec import Struct


class ExploredRoute(Struct, frozen=True):
    request: str  # "METHOD /path", with {} for each path parameter
    request_count: int
    planned_request_count: int  # exceeds `request_count` if the budget was exhausted
    has_succeeded: bool  # at least one request was not refused
    skip_reason: str = ""  # empty unless the route was skipped
    branch_selector: str = ""  # " (name = value)" if constant parameters select one branch of the route


class ExplorationResult(Struct, frozen=True):
    routes: tuple[ExploredRoute, ...]
    unprobed_path_count: int = 0  # candidate paths that remained when the probe limit was reached
