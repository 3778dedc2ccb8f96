"""Format steps as a TOML scenario that can be appended to a contract."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from verify.base.text import format_toml_key, format_toml_value
from verify.contract.model import Step


def format_scenario(name: str, steps: Sequence[Step], store_size: str = "whole") -> str:
    lines = ["[[scenario]]", f"name = {format_toml_value(name)}"]
    if store_size != "whole":
        lines.append(f"store = {format_toml_value(store_size)}")
    for step in steps:
        lines.append("[[scenario.step]]")
        for key, value in _convert_to_table(step).items():
            lines.append(f"{format_toml_key(key)} = {format_toml_value(value)}")
    return "\n".join(lines)


def _convert_to_table(struct: Struct) -> dict[str, object]:
    """Return the fields of `struct` that differ from their defaults, by their names in the contract."""
    table = {}
    for field in msgspec.structs.fields(struct):
        value = getattr(struct, field.name)
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if value != default:
            table[field.encode_name] = _convert_value(value)
    return table


def _convert_value(value: object) -> object:
    if isinstance(value, tuple):
        return [_convert_value(item) for item in value]
    if isinstance(value, Struct):
        return _convert_to_table(value)
    return value
