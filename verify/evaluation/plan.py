"""Load and validate an ablation plan: the baseline (A0), conditions that each change one thing, and the measures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_text
from verify.contract.decode import decode_toml
from verify.contract.gold import find_duplicates
from verify.contract.model import Contract, NonEmptyString, NonNegativeInt, Scenario, TomlTable
from verify.contract.values import PLACEHOLDER_PATTERN, parse_request
from verify.evaluation.harness import build_measurement_env

BASELINE_CONDITION_ID = "A0"
RECALL_MEASURE = "recall"
SCENARIOS_MEASURE = "scenarios"
MAX_CONDITION_COUNT = 100
_MIN_CONDITION_COUNT = 2  # the baseline and one to compare with it
MAX_SEED_COUNT = 100
_CHANGE_KEYS = ("env", "cflags", "patch")
_ENV_PLACEHOLDERS = ("seed", "store", "port", "home", "embedder", "engram")

PlanIdentifier = Annotated[str, Meta(pattern=r"^\w[\w.-]*$", max_length=32)]


class AblationCondition(TomlTable, frozen=True):
    id: PlanIdentifier
    component: str = ""  # what the condition removes from the baseline
    adds: bool = False  # the condition adds the component instead
    env: dict[str, str] = {}
    cflags: tuple[NonEmptyString, ...] = ()
    patch: NonEmptyString | None = None
    patch_root: NonEmptyString = "."
    indirect: bool = False  # the executable does not contain the names in `env` as literals
    unsafe: bool = False
    target: PlanIdentifier | None = None


class ScorerProbe(TomlTable, frozen=True):
    id: NonEmptyString
    request: str
    json: Any = None
    headers: dict[str, str] = {}

    def __post_init__(self) -> None:
        parse_request(self.request)


class Scorer(TomlTable, frozen=True):
    name: PlanIdentifier
    command: Annotated[tuple[NonEmptyString, ...], Meta(min_length=1)]
    probe: Annotated[tuple[ScorerProbe, ...], Meta(min_length=1)]
    timeout: Annotated[float, Meta(gt=0, le=86400)] = 600


class PlanDocument(TomlTable, frozen=True):
    condition: Annotated[tuple[AblationCondition, ...], Meta(max_length=MAX_CONDITION_COUNT)] = ()
    format: Literal[1] = 1
    seeds: Annotated[tuple[NonNegativeInt, ...], Meta(min_length=1, max_length=MAX_SEED_COUNT)] = (1, 2, 3)
    alpha: Annotated[float, Meta(ge=0.0001, le=0.2)] = 0.05
    target: PlanIdentifier = RECALL_MEASURE
    recall: bool = True
    scenarios: bool | tuple[NonEmptyString, ...] = False
    env: dict[str, str] = {}
    model: dict[str, str | int | float | bool] = {}
    scorer: tuple[Scorer, ...] = ()

    @property
    def measure_names(self) -> list[str]:
        names = []
        if self.recall:
            names.append(RECALL_MEASURE)
        if self.scenarios:
            names.append(SCENARIOS_MEASURE)
        return names + [scorer.name for scorer in self.scorer]

    @property
    def condition_ids(self) -> list[str]:
        return [condition.id for condition in self.condition]


class AblationPlan(Struct, frozen=True):
    document: PlanDocument
    file: Path
    sha256: str
    patches: dict[str, str]  # the patch text, by condition id

    @property
    def corrected_alpha(self) -> float:
        """The Bonferroni-corrected alpha. It counts all conditions, so a result does not depend on which were run."""
        return self.document.alpha / (len(self.document.condition) - 1)

    def describe_change(self, condition: AblationCondition) -> str:
        if condition.patch:
            return f"patch {condition.patch}"
        settings = (f"{name}={value}" if value else f"unset {name}" for name, value in condition.env.items())
        return " ".join([*settings, *condition.cflags]) or "none"


def load_plan(file: Path) -> AblationPlan:
    text = read_text(file)
    document = decode_toml(text, PlanDocument, file)
    if first_error := next(_find_plan_errors(document), None):
        raise InputError(f"{file}: {first_error}")
    conditions = sorted(document.condition, key=lambda condition: condition.id != BASELINE_CONDITION_ID)
    patches = {condition.id: read_text(file.parent / condition.patch) for condition in conditions if condition.patch}
    digest = compute_sha256("".join([text, *patches.values()]).encode())
    return AblationPlan(msgspec.structs.replace(document, condition=tuple(conditions)), file, digest, patches)


def select_plan_scenarios(plan: AblationPlan, contract: Contract) -> list[Scenario]:
    selection = plan.document.scenarios
    if not selection:
        return []
    scenarios_by_name = {scenario.name: scenario for scenario in contract.scenario}
    names = list(scenarios_by_name) if selection is True else list(dict.fromkeys(selection))
    if not names:
        raise InputError(f"{plan.file}: it scores scenarios, and {contract.file.name} has none")
    for name in names:
        if name not in scenarios_by_name:
            raise InputError(f"{plan.file}: {contract.file.name} has no scenario named {name!r}")
    return [scenarios_by_name[name] for name in names]


def require_changed_env(plan: AblationPlan, contract: Contract) -> None:
    baseline_env = build_measurement_env(contract) | plan.document.env
    for condition in plan.document.condition:
        if condition.env and all(baseline_env.get(name, "") == value for name, value in condition.env.items()):
            raise build_no_effect_error(plan, condition, f"{BASELINE_CONDITION_ID} has that environment already")


def build_no_effect_error(plan: AblationPlan, condition: AblationCondition, reason: str) -> InputError:
    return InputError(f"{plan.file}: condition {condition.id} changes nothing: {reason}")


def _find_plan_errors(document: PlanDocument) -> Iterator[str]:
    yield from _find_duplicate_names(document)
    if BASELINE_CONDITION_ID not in document.condition_ids:
        remedy = f'add a [[condition]] with id = "{BASELINE_CONDITION_ID}" and no change'
        yield f"there is no {BASELINE_CONDITION_ID}; {remedy}"
    if len(document.condition) < _MIN_CONDITION_COUNT:
        yield f"there is no condition to compare with {BASELINE_CONDITION_ID}"
    first_id_by_change: dict[object, str] = {}
    for condition in document.condition:
        yield from _find_change_errors(condition)
        change = (tuple(sorted(condition.env.items())), condition.cflags, condition.patch)
        first_id = first_id_by_change.setdefault(change, condition.id)
        if first_id != condition.id:
            yield f"conditions {first_id} and {condition.id} make the same change"
        target = condition.target or document.target
        if target not in document.measure_names:
            measures_text = ", ".join(document.measure_names) or "none"
            yield f"the target `{target}` is not one of the plan's measures: {measures_text}"
    yield from _find_env_errors(document.env)
    for condition in document.condition:
        yield from _find_env_errors(condition.env)


def _find_duplicate_names(document: PlanDocument) -> Iterator[str]:
    namespaces = [
        ("condition id", document.condition_ids),
        ("seed", [str(seed) for seed in document.seeds]),
        ("measure's name", [RECALL_MEASURE, SCENARIOS_MEASURE, *(scorer.name for scorer in document.scorer)]),
    ]
    for scorer in document.scorer:
        namespaces.append(("probe id", [probe.id for probe in scorer.probe]))
    for kind, names in namespaces:
        for name in find_duplicates(names):
            yield f"the {kind} `{name}` is used twice"


def _find_change_errors(condition: AblationCondition) -> Iterator[str]:
    keys = [key for key in _CHANGE_KEYS if getattr(condition, key)]
    if condition.id == BASELINE_CONDITION_ID:
        if keys:
            yield f"{BASELINE_CONDITION_ID} is the unmodified soul, so it cannot have `{keys[0]}`"
    elif not keys:
        yield f"condition {condition.id} changes nothing: give it `env`, `cflags` or `patch`"
    elif len(keys) > 1:
        yield f"condition {condition.id} changes more than one thing: {' and '.join(keys)}"


def _find_env_errors(env: dict[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            yield f"{name!r} cannot be set as an environment variable"
        for placeholder in sorted(set(PLACEHOLDER_PATTERN.findall(value)) - set(_ENV_PLACEHOLDERS)):
            yield f"in env.{name}: unknown placeholder {{{placeholder}}}; use one of {', '.join(_ENV_PLACEHOLDERS)}"
