"""Load a contract, and validate the constraints that span several of its tables."""

import fnmatch
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_bytes, wrap_file_errors
from verify.contract.decode import decode_toml
from verify.contract.model import Contract, ContractDocument, Route, Scenario, ServicesTable, Step
from verify.contract.values import (
    AWKWARD_TEXT_PLACEHOLDER,
    LINKED_CANARY_PLACEHOLDERS,
    LONG_TEXT_PLACEHOLDER,
    LOOPBACK_HOST,
    PLACEHOLDER_PATTERN,
    normalize_address,
)

_SERVICE_PLACEHOLDERS = ("embedder", "engram")
_ENVIRONMENT_PLACEHOLDERS = ("store", "port", "home", *_SERVICE_PLACEHOLDERS)
_PREDEFINED_STEP_PLACEHOLDERS = ("n", *LINKED_CANARY_PLACEHOLDERS, LONG_TEXT_PLACEHOLDER, AWKWARD_TEXT_PLACEHOLDER)
# The keys of a step that are valid only together with `request`.
_REQUEST_KEYS = (*Route.__struct_fields__, "save", "forget", "keeps", "may_change", "names", "stores", "meanwhile")


def load_contract(file: Path) -> Contract:
    if not file.exists():
        raise InputError(f"{file}: no such contract; run `verify-soul-contract init` to draft one")
    return parse_contract(read_bytes(file), file)


def parse_contract(data: bytes, file: Path) -> Contract:
    with wrap_file_errors(file, "read"):
        document = decode_toml(data.decode("utf-8-sig"), ContractDocument, file)
    if error := next(_find_document_errors(document), None):
        raise InputError(f"{file}: {error}")
    return Contract(**msgspec.structs.asdict(document), file=file.absolute(), sha256=compute_sha256(data))


def _find_document_errors(document: ContractDocument) -> Iterator[str]:
    yield from _find_environment_errors(document.boot.env, document.services)
    for profile in document.boot.profile:
        yield from _find_environment_errors(profile.env, document.services)
    yield from _find_path_errors("store.path", document.store.path)
    for path in document.boot.files:
        yield from _find_path_errors("boot.files", path)
    yield from _find_may_change_errors(document)
    for scenario in document.scenario:
        yield from _find_scenario_errors(scenario, document.services)
    yield from _find_duplicate_errors("service address", _get_listening_addresses(document))
    yield from _find_duplicate_errors("scenario name", [scenario.name for scenario in document.scenario])
    yield from _find_duplicate_errors("profile name", [profile.name for profile in document.boot.profile])
    if document.route and document.route[0].differs:
        yield "in route #1: `differs` compares with the route before, and there is none"


def _get_listening_addresses(document: ContractDocument) -> list[str]:
    ports = [service.port for service in (document.services.embedder, document.services.engram) if service]
    if document.boot.port:
        ports.append(document.boot.port)
    return [str(normalize_address(LOOPBACK_HOST, port)) for port in ports]


def _find_duplicate_errors(kind: str, names: list[str]) -> Iterator[str]:
    for name, count in Counter(names).items():
        if count > 1:
            yield f"the {kind} `{name}` is used twice"


def _find_environment_errors(environment: dict[str, str], services: ServicesTable) -> Iterator[str]:
    for name, value in environment.items():
        if not name or "=" in name or "\0" in name + value:
            yield f"in boot.env: {name!r} cannot be set as an environment variable"
        for placeholder in PLACEHOLDER_PATTERN.findall(value):
            if placeholder not in _ENVIRONMENT_PLACEHOLDERS:
                valid_placeholders = ", ".join(_ENVIRONMENT_PLACEHOLDERS)
                yield f"in boot.env.{name}: unknown placeholder {{{placeholder}}}; use one of {valid_placeholders}"
            elif placeholder in _SERVICE_PLACEHOLDERS and getattr(services, placeholder) is None:
                yield f"in boot.env.{name}: {{{placeholder}}} needs a [services.{placeholder}] table"


def _find_path_errors(key: str, path: str) -> Iterator[str]:
    if ".." in PurePosixPath(path).parts or "\0" in path or _extract_placeholders(path) - {"home"}:
        yield f"in {key}: {path!r} must be a path in the sandbox without `..`, such as {{home}}/.neuron/file.json"


def _find_may_change_errors(document: ContractDocument) -> Iterator[str]:
    patterns = list(document.boot.may_change)
    for scenario in document.scenario:
        for step in scenario.step:
            patterns += step.may_change
    for pattern in patterns:
        if not fnmatch.filter(document.boot.files, pattern):
            yield f"in may_change: {pattern!r} is not one of [boot.files]"


def _find_scenario_errors(scenario: Scenario, services: ServicesTable) -> Iterator[str]:
    if scenario.step[0].differs:
        yield f"in scenario {scenario.name!r}: `differs` compares with the step before, and there is none"
    defined_placeholders = set(_PREDEFINED_STEP_PLACEHOLDERS)
    follows_kill = False
    for step_number, step in enumerate(scenario.step, 1):
        location = f"in scenario {scenario.name!r}, step {step_number}"
        # A step's expectations may use the values that the step saves; its request may not.
        undefined_placeholders = _extract_placeholders(step.request) - defined_placeholders
        defined_placeholders |= step.save.keys()
        undefined_placeholders |= _extract_expectation_placeholders(step) - defined_placeholders
        for placeholder in sorted(undefined_placeholders):
            yield f"{location}: no earlier step saves {{{placeholder}}}"
        for error in find_step_errors(step, services, follows_kill):
            yield f"{location}: {error}"
        follows_kill = step.kill is True


def _extract_expectation_placeholders(step: Step) -> set[str]:
    node_references = msgspec.json.encode([step.forget, step.keeps, step.names]).decode()
    # A stored text may contain literal braces, if the request body contains them too.
    stored_text_placeholders = _extract_placeholders(" ".join(step.stores)) - _extract_placeholders(str(step.json))
    return _extract_placeholders(node_references) | stored_text_placeholders


def _extract_placeholders(text: str) -> set[str]:
    return set(PLACEHOLDER_PATTERN.findall(text))


def find_step_errors(step: Step, services: ServicesTable, follows_kill: bool = False) -> Iterator[str]:
    if not step.request:
        yield from _find_missing_request_errors(step)
    if step.meanwhile and (step.meanwhile.has_fault_or_clock_change or not step.meanwhile.request):
        yield "`meanwhile` is a request, and can hold no fault"
    if follows_kill and not step.restart:
        yield "the step before kills the soul, so this one needs `restart = true`"
    if step.outage and step.outage.service not in services.addresses:
        service_names = ", ".join(services.addresses) or "none"
        yield f"{step.outage.service!r} is not a mock service; the contract has {service_names}"


def _find_missing_request_errors(step: Step) -> Iterator[str]:
    if not (step.restart or step.has_fault_or_clock_change):
        yield "missing key `request`"
    default_step = Step()
    for key in _REQUEST_KEYS:
        if getattr(step, key) != getattr(default_step, key):
            yield f"`{key}` needs a `request`"
