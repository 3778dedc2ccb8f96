"""The description and help text of each finding code, independent of any run. The texts are in rules.toml."""

import tomllib
from functools import cache
from importlib.resources import files

from msgspec import Struct


class RuleText(Struct, frozen=True):
    description: str
    help: str


@cache
def load_rule_texts() -> dict[str, RuleText]:
    entries = tomllib.loads((files("verify.report") / "rules.toml").read_text("utf-8"))
    return {code: RuleText(*texts) for code, texts in entries.items()}


def get_rule_text(code: str) -> RuleText:
    """Return the texts for `code`, or a default: a report from another version may contain an unknown code."""
    default = RuleText(f"The gate reported {code}.", "The alert's message gives the cause and the remedy.")
    return load_rule_texts().get(code, default)
