"""Templates of successful requests, and a builder that turns them into steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from verify.contract.model import Step
from verify.contract.values import LINKED_CANARY_PLACEHOLDERS, SYNTHETIC_VALUE_PREFIX
from verify.trials.explore.endpoint import OMITTED, Endpoint, ParameterKind, ParameterValues, RequestParameter


class RequestTemplate(Struct, frozen=True, eq=False):
    endpoint: Endpoint
    pool: ResourcePool | None = None  # supplies the values of `key_parameters`
    key_parameters: tuple[RequestParameter, ...] = ()
    constants: ParameterValues = {}  # from the contract, for parameters that reject a synthetic value
    content_parameters: tuple[RequestParameter, ...] = ()  # their values are stored in a node's content
    metadata_parameters: tuple[RequestParameter, ...] = ()  # their values are stored in another field
    modifies_memory: bool = False
    saves_before_reply: bool = False


class ResourcePool(Struct, frozen=True, eq=False):
    """A kind of resource that a request can refer to."""

    producer: RequestTemplate | None = None  # None: canaries with edges
    # The field of the producer's reply, or the parameter of its request, that identifies a resource.
    identifier_source: str | RequestParameter = ""


CANARY_POOL = ResourcePool()


class RequestSequenceBuilder:
    """Accumulates steps. All synthetic values are distinct, unless a caller passes one in again."""

    def __init__(self, format_value: Callable[[int], str] = f"{SYNTHETIC_VALUE_PREFIX}-note-{{}}-here".format) -> None:
        self.steps: list[Step] = []
        self._format_value = format_value
        self._value_count = 0
        self._canary_count = 0

    def generate_unique_value(self) -> str:
        self._value_count += 1
        return self._format_value(self._value_count)

    def add_request(
        self, template: RequestTemplate, overrides: Mapping[RequestParameter, Any] = {}, **step_fields: Any
    ) -> ParameterValues:
        """Add the request of `template`, after those that create its resources. Return the values that it sends."""
        endpoint = template.endpoint
        key_values = self._create_key_values(template, overrides)
        defaults = {parameter: self._generate_default(kind) for parameter, kind in endpoint.parameters.items()}
        values = defaults | template.constants | key_values | dict(overrides)
        names = _list_target_names(template, values) if endpoint.is_write else ()
        contents = (values.get(parameter) for parameter in template.content_parameters)
        stores = tuple(dict.fromkeys(content for content in contents if isinstance(content, str) and content))
        self.steps.append(endpoint.build_step(values, names=names, stores=stores, **step_fields))
        return values

    def create_resource(self, pool: ResourcePool, name: str | None = None, parents: Sequence[str] = ()) -> list[str]:
        """Create a resource with `name` as each of its texts. Return its parents' identifiers, and last its own."""
        producer = pool.producer
        if not producer:
            placeholder = LINKED_CANARY_PLACEHOLDERS[self._canary_count % len(LINKED_CANARY_PLACEHOLDERS)]
            self._canary_count += 1
            return [f"{{{placeholder}}}"]
        source = pool.identifier_source
        overrides: ParameterValues = dict(zip(producer.key_parameters, parents, strict=False))
        if name:
            overrides |= dict.fromkeys(producer.content_parameters, name)
        self._value_count += 1
        if isinstance(source, RequestParameter):
            if name:
                overrides[source] = name
            values = self.add_request(producer, overrides, save={})
            identifier = values[source]
        else:
            placeholder = f"created_{self._value_count}"
            values = self.add_request(producer, overrides, save={placeholder: source})
            identifier = f"{{{placeholder}}}"
        return [*(values[key] for key in producer.key_parameters), identifier]

    def drain_steps(self) -> list[Step]:
        steps = self.steps
        self.steps = []
        return steps

    def _create_key_values(
        self, template: RequestTemplate, overrides: Mapping[RequestParameter, Any]
    ) -> ParameterValues:
        keys = [key for key in template.key_parameters if key not in overrides]
        if not (template.pool and keys):
            return {}
        # /sessions/{}/messages/{} takes a message and the session that it was created in.
        identifiers = self.create_resource(template.pool)
        if len(identifiers) >= len(keys):
            identifiers = identifiers[-len(keys) :]
        else:
            identifiers += [self.create_resource(template.pool)[-1] for _ in keys[1:]]
        return dict(zip(keys, identifiers, strict=False))

    def _generate_default(self, kind: ParameterKind) -> object:
        if kind == "number":
            return 1
        return True if kind == "flag" else self.generate_unique_value()


def _list_target_names(template: RequestTemplate, values: ParameterValues) -> tuple[str, ...]:
    """Return the values that may identify what the request is allowed to delete or change."""
    names = []
    for parameter, value in values.items():
        kind = template.endpoint.parameters.get(parameter)
        if kind == "key" or (kind == "text" and parameter not in template.constants):
            names.append("" if value is OMITTED else str(value))
    return tuple(dict.fromkeys(names))
