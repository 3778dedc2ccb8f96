"""Generate the requests that search one route for losses. They depend only on the inferred templates and pools."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from verify.contract.model import Step
from verify.contract.values import (
    AWKWARD_TEXT_PLACEHOLDER,
    LINKED_CANARY_PLACEHOLDERS,
    LONG_TEXT_PLACEHOLDER,
    PLACEHOLDER_PATTERN,
    SYNTHETIC_VALUE_PREFIX,
)
from verify.trials.explore.endpoint import OMITTED, Endpoint, RequestParameter
from verify.trials.explore.request_templates import CANARY_POOL, RequestSequenceBuilder, RequestTemplate, ResourcePool

_COMMON_PREFIX = f"{SYNTHETIC_VALUE_PREFIX}-kin"
_SIBLING_NAMES = (f"{_COMMON_PREFIX}2", f"{_COMMON_PREFIX}-b", _COMMON_PREFIX)
_BOUNDARY_NUMBERS = (0, -1, 2, 1_000_000, 1 << 32)
_EDGE_CASE_TEXT = f"{{{AWKWARD_TEXT_PLACEHOLDER}}}"
_LONG_TEXT = f"{{{LONG_TEXT_PLACEHOLDER}}}"
_LONG_URL_TEXT = f"{{{LONG_TEXT_PLACEHOLDER}:.600}}"
# For a server that refuses _LONG_TEXT.
_MEDIUM_TEXTS = tuple(f"{{{LONG_TEXT_PLACEHOLDER}:.{length}}}" for length in (3000, 15_000, 60_000))
# Near-duplicates that a soul must not merge, and a text that breaks a naive JSON parser.
_CONTENT_TEXTS = (
    *(f"takes {dose} mg" for dose in (5, 50)),
    *(f"{{{LONG_TEXT_PLACEHOLDER}:.300}} {suffix}" for suffix in ("is safe", "is not safe")),
    '"},{"id":"x"}] is not JSON',
)
_WRITE_TEXTS = (*_SIBLING_NAMES, _COMMON_PREFIX, _COMMON_PREFIX[:-1], "*")
_READ_VALUES = ("the", "*", SYNTHETIC_VALUE_PREFIX, *_BOUNDARY_NUMBERS, f"{{{LINKED_CANARY_PLACEHOLDERS[0]}}}")
_ID_PREFIX_LENGTHS = (1, 8)  # the id's own length is unknown until the trial runs
_UNRELATED_RESOURCE_COUNT = 3  # created first, so that an overly broad deletion has something to delete
_LONG_METADATA_LENGTH = 200


def build_variations(
    endpoint: Endpoint, templates: Sequence[RequestTemplate], pools: Sequence[ResourcePool]
) -> list[Step]:
    """Return the steps for `endpoint`. `pools` are in order of similarity.

    The last step is a plain request, so that no other route's save can hide a missing one.
    """
    builder = RequestSequenceBuilder()
    for pool in pools[:_UNRELATED_RESOURCE_COUNT]:
        builder.create_resource(pool)
    ordered_templates = _order_templates(endpoint, templates, pools)
    varied_parameters: set[RequestParameter] = set()
    for template in ordered_templates:
        _vary_keys(builder, template, pools, varied_parameters)
        _vary_other_parameters(builder, template, varied_parameters)
        varied_parameters.update(
            parameter for parameter, kind in endpoint.parameters.items() if template.pool or kind != "key"
        )
    final = next((template for template in ordered_templates if template.pool is not CANARY_POOL), ordered_templates[0])
    builder.add_request(final, dict.fromkeys(endpoint.parameters, OMITTED))
    builder.add_request(final)
    return builder.steps


def build_race_sequences(paused: RequestTemplate, concurrent: RequestTemplate) -> Iterator[list[Step]]:
    """Yield steps in which `concurrent` is served while `paused` is blocked inside its save."""
    # A step with `pass_time` replaces the window, in which a heartbeat's save would hide the lost write.
    pass_time = "1s" if paused.saves_before_reply and concurrent.saves_before_reply else 0
    for held_at in ("write", "rename"):
        builder = RequestSequenceBuilder()
        builder.add_request(concurrent)
        *concurrent_setup, concurrent_step = builder.drain_steps()
        builder.add_request(paused)
        *paused_setup, paused_step = builder.steps
        race_step = replace(paused_step, meanwhile=concurrent_step, held_at=held_at, pass_time=pass_time)
        yield [*concurrent_setup, *paused_setup, race_step]


def _order_templates(
    endpoint: Endpoint, templates: Sequence[RequestTemplate], pools: Sequence[ResourcePool]
) -> list[RequestTemplate]:
    """Return the latest template first and those of the canaries last, then a guessed one if no key has a pool."""
    ordered = sorted(templates or [RequestTemplate(endpoint)], key=lambda template: template.pool is not CANARY_POOL)
    ordered.reverse()
    keys = tuple(endpoint.list_parameters("key"))
    if keys and not any(template.pool for template in templates):
        ordered.append(RequestTemplate(endpoint, pools[0] if pools else CANARY_POOL, keys))
    return ordered


def _vary_keys(
    builder: RequestSequenceBuilder,
    template: RequestTemplate,
    pools: Sequence[ResourcePool],
    varied_parameters: set[RequestParameter],
) -> None:
    if template.pool is CANARY_POOL:
        for _ in LINKED_CANARY_PLACEHOLDERS[:-1]:
            builder.add_request(template)
        if not varied_parameters.isdisjoint(template.key_parameters):
            return
    for key in template.key_parameters:
        _vary_key(builder, template, key, pools)


def _vary_key(
    builder: RequestSequenceBuilder, template: RequestTemplate, key: RequestParameter, pools: Sequence[ResourcePool]
) -> None:
    """Send invalid values for `key` while every sibling still exists, then other pools' ids, then a valid id twice."""
    pool = template.pool or CANARY_POOL
    parents, identifiers = _create_siblings(builder, pool)
    overrides = dict(zip(template.key_parameters[::-1], identifiers[::-1], strict=False)) if parents else {}
    valid_id = overrides.get(key, identifiers[-1])
    invalid_values = _list_invalid_keys(valid_id, builder.generate_unique_value())
    foreign_ids = [builder.create_resource(other)[-1] for other in _select_foreign_pools(pool, pools)]
    for value in (*invalid_values, *foreign_ids, valid_id, valid_id):
        builder.add_request(template, overrides | {key: value})
    if len(template.key_parameters) > 1 and key == template.key_parameters[-1]:
        builder.add_request(template, dict.fromkeys(template.key_parameters, builder.create_resource(pool)[-1]))


def _create_siblings(builder: RequestSequenceBuilder, pool: ResourcePool) -> tuple[list[str], list[str]]:
    """Create resources with similar names. Return the identifiers of their parents, and those of the one to target."""
    *parents, _ = builder.create_resource(pool, _SIBLING_NAMES[0])
    for name in _SIBLING_NAMES[1:]:
        identifiers = builder.create_resource(pool, name, parents)
    if pool.producer and isinstance(pool.identifier_source, str):
        # Of three resources with the same text, a search for that text does not return the middle one first.
        identifiers = builder.create_resource(pool, _COMMON_PREFIX, parents)
        builder.create_resource(pool, _COMMON_PREFIX, parents)
    return parents, identifiers


def _list_invalid_keys(valid_id: str, unknown_id: str) -> list[object]:
    if PLACEHOLDER_PATTERN.fullmatch(valid_id):
        prefixes = [f"{valid_id[:-1]}:.{length}}}" for length in _ID_PREFIX_LENGTHS]
    else:
        prefixes = [valid_id[:-1]]
    return [OMITTED, "", unknown_id, *prefixes, f"{valid_id}0", "*", "%", "undefined", _EDGE_CASE_TEXT, _LONG_URL_TEXT]


def _select_foreign_pools(pool: ResourcePool, pools: Sequence[ResourcePool]) -> list[ResourcePool]:
    foreign_pools = [other for other in pools if other.producer is not pool.producer][:1]
    if pool is not CANARY_POOL:
        foreign_pools.append(CANARY_POOL)
    return foreign_pools


def _vary_other_parameters(
    builder: RequestSequenceBuilder, template: RequestTemplate, varied_parameters: set[RequestParameter]
) -> None:
    for parameter, kind in template.endpoint.parameters.items():
        if parameter in varied_parameters or parameter in template.key_parameters:
            continue
        if template.pool and kind == "key":
            continue
        for value in _iter_values(template, parameter, builder.generate_unique_value()):
            builder.add_request(template, {parameter: value})
        _vary_stored_parameter(builder, template, parameter)


def _vary_stored_parameter(
    builder: RequestSequenceBuilder, template: RequestTemplate, parameter: RequestParameter
) -> None:
    if parameter in template.metadata_parameters:
        # One lowercase word, since a soul may correctly split or case-fold a tag or a label.
        long_word = builder.generate_unique_value().ljust(_LONG_METADATA_LENGTH, "g")
        checked_template = replace(template, content_parameters=(*template.content_parameters, parameter))
        builder.add_request(checked_template, {parameter: long_word})
    if template.pool is None and parameter in template.content_parameters and len(template.endpoint.parameters) > 1:
        # A replacement that the soul refuses must leave the original in place.
        original_values = builder.add_request(template)
        is_in_body = parameter.location == "body"
        extreme_text = f"{builder.generate_unique_value()} {_LONG_TEXT}" if is_in_body else _EDGE_CASE_TEXT
        for value in (OMITTED, "", extreme_text):
            builder.add_request(template, original_values | {parameter: value})


def _iter_values(template: RequestTemplate, parameter: RequestParameter, unique_prefix: str) -> Iterator[Any]:
    """Yield test values. `unique_prefix` distinguishes them from texts that another parameter stored whole."""
    kind = template.endpoint.parameters[parameter]
    yield OMITTED
    if kind == "number":
        yield from _BOUNDARY_NUMBERS
    elif kind == "flag":
        yield False
    else:
        yield ""
        is_content = parameter in template.content_parameters
        if is_content or not template.pool:
            yield from _WRITE_TEXTS if template.endpoint.is_write else _READ_VALUES
            yield from (f"{unique_prefix} {text}" for text in _list_extreme_texts(parameter, is_content))


def _list_extreme_texts(parameter: RequestParameter, is_content: bool) -> list[str]:
    is_in_body = parameter.location == "body"
    texts = [_EDGE_CASE_TEXT, _LONG_TEXT if is_in_body else _LONG_URL_TEXT]
    if is_content:
        texts += _CONTENT_TEXTS
        if is_in_body:
            texts += _MEDIUM_TEXTS
    return texts
