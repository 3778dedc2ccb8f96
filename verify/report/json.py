"""The JSON report: the whole result, sealed. It is the only format that can be loaded again."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

import msgspec

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_text
from verify.datamodel.result import ADDED_FIELD_META, Result

_FORMAT_VERSION = 1
_CI_COMMAND_PREFIX = re.compile(r"(##(?:vso)?)\[")
# A finding can have thousands of losses and locations. Removing the line breaks at their depth puts each on one line.
_NESTED_LINE_BREAK = re.compile(r"\n {14,}|\n {12}(?=[}\]])")


def format_safe_json(value: object) -> str:
    """Return `value` as indented ASCII JSON that contains no terminal escape sequence and no CI runner command."""
    compact_json = _CI_COMMAND_PREFIX.sub(r"\1\\u005b", json.dumps(msgspec.to_builtins(value)))
    return msgspec.json.format(compact_json) + "\n"


def render_result(result: Result, contract_directory: PurePath) -> str:
    return _NESTED_LINE_BREAK.sub("", format_safe_json(result.attach_seal()))


def load_report(path: Path) -> Result:
    try:
        document = msgspec.json.decode(read_text(path), type=dict[str, Any])
        if document.get("format") != _FORMAT_VERSION:
            raise InputError(
                f"{path}: its report format is {document.get('format')!r}; this version reads format {_FORMAT_VERSION}"
            )
        result = msgspec.convert(document, Result)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a gate report: {error}") from error
    # The document is hashed, not the Result, so that the seal also covers fields that this version does not know.
    if result.seal != compute_sha256(msgspec.json.encode(document | {"seal": ""})):
        raise InputError(f"{path}: the seal does not match: the report was changed after it was written")
    return result


def build_report_schema() -> dict[str, Any]:
    """Return the report's JSON Schema. Every field is required, even with a default, unless it was added later."""
    schema = msgspec.json.schema(Result)
    for definition in schema["$defs"].values():
        definition["required"] = [
            name
            for name, field in definition["properties"].items()
            if field.get("description") != ADDED_FIELD_META.description
        ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(format_safe_json(build_report_schema()), end="")
