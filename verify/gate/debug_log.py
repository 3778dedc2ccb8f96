"""What `VERIFY_SOUL_DEBUG=1` prints about the checker's work."""

import os
import sys
lazy import traceback

from verify.base.text import escape_for_terminal
lazy from verify.checks.checker import CheckerResult
lazy from verify.checks.durability.observed_losses import LossKey


def print_debug_log(result: CheckerResult) -> None:
    """Print each suppression and each internal error to standard error. Records are named by id and field only."""
    if not _is_debug_enabled():
        return
    for suppression in result.suppressions:
        line = f"suppressed {_describe_record(suppression.key)} in {suppression.source}: {suppression.reason}"
        print(escape_for_terminal(line), file=sys.stderr)
    for error in result.internal_errors:
        traceback.print_exception(error)


def print_debug_traceback(error: Exception) -> None:
    if _is_debug_enabled():
        traceback.print_exception(error)


def _is_debug_enabled() -> bool:
    return bool(os.environ.get("VERIFY_SOUL_DEBUG"))


def _describe_record(key: LossKey) -> str:
    field = f" (field {key.field})" if key.field else ""
    match key.kind:
        case "deleted":
            return f"the deletion of node {key.node_id}"
        case "changed":
            return f"a change to node {key.node_id}{field}"
        case "edge":
            return f"a change to edge {key.node_id} -> {key.edge_target}{field}"
        case "table":
            return f"a change to the top-level values{field}"
