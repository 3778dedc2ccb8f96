"""A draft of a contract. Trial boots use its rendered TOML, so the contract that is written is the one tested."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from msgspec import Struct
from msgspec.structs import asdict, replace

from verify.base.text import escape_for_terminal, format_list, format_toml_key, format_toml_value
from verify.checks.reporting.scenario_toml import format_scenario
from verify.contract.load import parse_contract
from verify.contract.model import Contract, ForgetRule, Route, Scenario, StoreTable
from verify.runtime.nodes import BOOT_COUNTER_LABEL

DEFAULT_STORE_PATH = StoreTable().path


class RuleSuggestion(Struct, frozen=True):
    """A rule that would allow an observed deletion. It is only written as a comment."""

    rule: ForgetRule
    evidence: str


class ContractDraft(Struct, frozen=True, kw_only=True):
    source: str
    runtime: str
    version: str
    cflags: tuple[str, ...]
    libs: tuple[str, ...] = ()
    flags_script: str | None = None
    snapshot: str | None = None
    store_path: str = DEFAULT_STORE_PATH
    ready_path: str = "/"
    port: int | None = None
    env: dict[str, str] = {}
    unset_variables: tuple[str, ...] = ()
    files: dict[str, str] = {}
    embedder_profile_env: dict[str, str] = {}
    engram_profile_env: dict[str, str] = {}
    embedder_port: int | None = None  # None if the mock service is not configured
    engram_port: int | None = None
    stub_requests: tuple[str, ...] = ()  # requests to the engram server that its mock does not implement
    offline_addresses: tuple[str, ...] = ()
    routes: tuple[Route, ...] = ()
    excluded_routes: dict[str, str] = {}  # the reason, by route
    scenarios: tuple[Scenario, ...] = ()
    rule_suggestions: tuple[RuleSuggestion, ...] = ()
    warnings: tuple[str, ...] = ()
    is_safety_contact_missing: bool = False  # the soul reads such a file, and the repository has no copy

    def add_warning(self, warning: str) -> ContractDraft:
        """Return a copy with `warning` appended, unless it is already present."""
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, warning))))

    def render_toml(self) -> bytes:
        text = _load_template().render(
            draft=self, default_store_path=DEFAULT_STORE_PATH, counter_label=BOOT_COUNTER_LABEL
        )
        return text.encode()

    def to_contract(self, contract_file: Path, lock_file: Path) -> Contract:
        return _TrialContract(**asdict(parse_contract(self.render_toml(), contract_file)), lock=lock_file)


class _TrialContract(Contract, frozen=True, kw_only=True):
    """A contract whose lock file stays outside the repository until the draft is complete."""

    lock: Path

    @property
    def lock_file(self) -> Path:
        return self.lock


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("verify.onboard"),
        undefined=StrictUndefined,
        finalize=lambda value: str(value).encode(errors="replace").decode(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        toml_value=format_toml_value,
        toml_key=format_toml_key,
        format_list=format_list,
        escape_for_terminal=escape_for_terminal,
        format_scenario=format_scenario,
    )
    return environment.get_template("contract.toml.jinja")
