"""Results of analysing the soul's source: its use of builtins, and where a search result reaches a delete."""

from bisect import bisect_right
from collections.abc import Iterable

from msgspec import Struct

from verify.datamodel.result import Location


class SearchDeleteSite(Struct, frozen=True):
    function: str  # where the search result flows into the delete
    location: Location  # of the call in `function` that yields the result
    search: str  # the builtin
    key: str | None  # the query, with `*` for each part computed at run time; None if it has no literal part
    limit: int | None
    sink: str  # the delete builtin
    sink_function: str  # the function that calls it
    is_guarded: bool  # every path from this search to the delete first compares a field of the hit for equality


class WriteSite(Struct, frozen=True):
    """A call of a builtin that deletes or overwrites."""

    function: str
    builtin: str
    location: Location
    is_used: bool = True  # the soul references the function


class Audit(Struct, frozen=True):
    sites: tuple[SearchDeleteSite, ...]
    delete_call_counts: dict[str, int]  # direct calls found, for each delete builtin
    function_count: int  # in the soul
    # Where the analysis is incomplete, as (function, reason): unparsed syntax, or a delete used as a pointer.
    analysis_gaps: tuple[tuple[str, str], ...] = ()
    write_sites: tuple[WriteSite, ...] = ()


class BuiltinUsage(Struct, frozen=True):
    name: str
    callers: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()


class SignatureMismatch(Struct, frozen=True):
    usage: BuiltinUsage
    description: str


class SymbolTable(Struct, frozen=True):
    """The soul's functions in the observed program, by their offset from the probe's `gate_start`."""

    base_offset: int
    start_offsets: list[int]
    end_offsets: list[int]
    names: list[str]

    def resolve_stack(self, return_offsets: Iterable[int]) -> tuple[str, ...]:
        """Return the function that contains each of `return_offsets`, omitting offsets outside the soul."""
        stack = []
        for offset in return_offsets:
            index = bisect_right(self.start_offsets, offset - 1) - 1
            if index >= 0 and offset <= self.end_offsets[index]:
                stack.append(self.names[index])
        return tuple(stack)


class RegenerationResult(Struct, frozen=True):
    exit_status: int | None  # None: the command timed out
    output: bytes
    stderr_text: str
