"""Decode TOML text to a typed value. Errors name TOML keys and tables, not Python types.

tomllib and msgspec report the details of these errors only as text, so this module parses their messages.
"""

import re
import tomllib
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

import msgspec
lazy from msgspec.inspect import type_info

from verify.base.errors import InputError

_MAX_QUOTED_LINE_LENGTH = 120
_MIN_SUGGESTION_SIMILARITY = 0.5  # low enough to suggest a key for a typo in a very short one


def decode_toml[T](text: str, model: type[T], file: Path) -> T:
    try:
        return msgspec.convert(tomllib.loads(text), model)
    except tomllib.TOMLDecodeError as error:
        remedy = "; move its keys under the first table of that name" if "twice" in str(error) else ""
        raise InputError(f"{file}: not valid TOML: {error}{_quote_error_line(text, str(error))}{remedy}") from error
    except RecursionError as error:
        raise InputError(f"{file}: not valid TOML: its values are nested too deeply") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{file}: {_format_validation_error(str(error), model)}") from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"{file}: not valid TOML: a number in it is too large") from error


def _quote_error_line(text: str, message: str) -> str:
    """Return the line that `message` refers to, escaped: the cause is often invisible, such as a no-break space."""
    match = re.search(r"at line (\d+)", message)
    if not match:
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    return ": " + ascii(line[:_MAX_QUOTED_LINE_LENGTH])


def _format_validation_error(message: str, model: type) -> str:
    description, _, key_path = message.partition(" - at `$.")
    key_path = key_path.rstrip("`")
    if key_path == "format" and description.startswith("Invalid enum value"):
        return "its `format` is not one that this release reads; upgrade verify-soul-contract"
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", description, re.DOTALL):
        description = _format_unknown_key(match[1], _get_valid_keys(model, key_path))
    description = description.replace("Object missing required field", "missing key").replace("`object`", "a table")
    if not key_path:
        return description
    one_based_path = re.sub(r"\[(\d+)\]", lambda index: f" #{int(index[1]) + 1}", key_path)
    return f"in {one_based_path}: {description}"


def _format_unknown_key(key: str, valid_keys: list[str]) -> str:
    if suggestions := get_close_matches(key, valid_keys, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY):
        return f"unknown key `{key}`; did you mean `{suggestions[0]}`?"
    return f"unknown key `{key}`; use {', '.join(valid_keys)}"


def _get_valid_keys(model: type, key_path: str) -> list[str]:
    """Return the keys of the table at `key_path` in `model`."""
    table_type: Any = type_info(model)
    for key in re.findall(r"[a-z_]+", key_path):
        field_type = next(field.type for field in table_type.fields if field.encode_name == key)
        table_type = _unwrap_table_type(field_type)
    return [field.encode_name for field in table_type.fields]


def _unwrap_table_type(field_type: Any) -> Any:
    """Return the struct type within the unions, sequences and mappings of `field_type`."""
    while not hasattr(field_type, "fields"):
        if hasattr(field_type, "types"):
            field_type = max(field_type.types, key=lambda member: hasattr(member, "fields"))
        elif hasattr(field_type, "item_type"):
            field_type = field_type.item_type
        else:
            field_type = field_type.value_type
    return field_type
