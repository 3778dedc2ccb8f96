"""Decide whether a soul may be published.

The API loads on first use, because the CLI and every pytest run import this package. PYTEST_DONT_REWRITE
"""

lazy from verify.api.functions import boot, check, diff
lazy from verify.api.live import Soul, SoulError
lazy from verify.base.errors import InputError
lazy from verify.datamodel.result import Result
lazy from verify.recovery.difference import Difference

__all__ = ["Difference", "InputError", "Result", "Soul", "SoulError", "boot", "check", "diff"]
