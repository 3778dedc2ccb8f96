"""The abstract domain of the audit, a taint analysis from search builtins to delete builtins.

A hit is one element of a search result. An `AbstractValue` records the known part of a value's text, the searches that
taint it, and the hits that are proven to match their search key if the value is true or false.

Invariants:
- Two values with the same non-empty `name` are equal at run time. The empty name gives no information.
- An origin moves from `unmatched_origins` to `matched_origins` only by a proof that contains the value's `hit_name`.
- A join keeps the origins of both values, and only the proofs that they have in common.
"""

from collections.abc import Hashable, Iterable

from msgspec import Struct
from msgspec.structs import replace

UNKNOWN_TEXT = "\0"  # the placeholder, within a text, for a part that is computed at run time
MAX_ABSTRACT_TEXT_LENGTH = 400  # bounds the growth of a text under repeated concatenation
WHOLE_HIT = ""  # the `hit_field` of a value that is the hit itself

type ValueName = tuple[Hashable, ...]
# The hits that are known to match exactly. None marks an unreachable case, which proves anything.
type MatchProof = frozenset[ValueName] | None


class SearchOrigin(Struct, frozen=True):
    function: str
    offset: int  # of the call in `function` that returns the search result
    builtin: str
    key: str
    limit: int | None


class ArgumentOrigin(Struct, frozen=True):
    """A placeholder for the searches that taint an argument, so that one summary serves many callers."""

    argument_index: int
    is_matched: bool
    key: str = UNKNOWN_TEXT


type TaintOrigin = SearchOrigin | ArgumentOrigin


class AbstractValue(Struct, frozen=True):
    name: ValueName = ()
    text: str = UNKNOWN_TEXT
    number: int | None = None
    may_be_empty: bool = False  # may be the empty string literal
    may_be_search_route: bool = False  # may contain the path of an HTTP search
    is_caller_dependent: bool = False  # `text` depends on an argument of an unknown caller
    unmatched_origins: frozenset[TaintOrigin] = frozenset()  # searches that reach it without an exact match
    matched_origins: frozenset[TaintOrigin] = frozenset()  # searches that reach it through an exact match
    hit_name: ValueName = ()  # the single hit that it derives from
    hit_field: str | None = None  # the field of that hit that it equals, unmodified
    proof_if_true: MatchProof = frozenset()
    proof_if_false: MatchProof = frozenset()

    @property
    def is_tainted(self) -> bool:
        return bool(self.unmatched_origins or self.matched_origins)

    @property
    def is_tracked(self) -> bool:
        """Whether the analysis must propagate this value through calls and memory."""
        return self.may_be_search_route or self.is_tainted


UNKNOWN_VALUE = AbstractValue()


def create_number_value(number: int) -> AbstractValue:
    """Return the value of an integer constant. The truth value that it cannot have is marked unreachable."""
    name = (f"={number}",)
    if number:
        return AbstractValue(name, number=number, proof_if_false=None)
    return AbstractValue(name, number=number, proof_if_true=None)


def create_element_name(collection: ValueName, index: ValueName) -> ValueName:
    return (*collection, "[", *index, "]")


def concatenate_texts(texts: Iterable[str]) -> str:
    """Join `texts`, merging adjacent unknown parts. Whatever exceeds MAX_ABSTRACT_TEXT_LENGTH becomes unknown."""
    text = "".join(texts)
    while UNKNOWN_TEXT * 2 in text:
        text = text.replace(UNKNOWN_TEXT * 2, UNKNOWN_TEXT)
    if len(text) <= MAX_ABSTRACT_TEXT_LENGTH:
        return text
    return text[:MAX_ABSTRACT_TEXT_LENGTH].rstrip(UNKNOWN_TEXT) + UNKNOWN_TEXT


def combine_taint(values: Iterable[AbstractValue], name: ValueName = ()) -> AbstractValue:
    """Return the result of an arbitrary computation on `values`."""
    tracked_values = [value for value in values if value.is_tracked]
    if not tracked_values:
        return AbstractValue(name)
    hit_names = {value.hit_name for value in tracked_values if value.unmatched_origins}
    return AbstractValue(
        name,
        may_be_search_route=any(value.may_be_search_route for value in tracked_values),
        unmatched_origins=frozenset().union(*(value.unmatched_origins for value in tracked_values)),
        matched_origins=frozenset().union(*(value.matched_origins for value in tracked_values)),
        hit_name=hit_names.pop() if len(hit_names) == 1 else (),
    )


def erase_identity(value: AbstractValue) -> AbstractValue:
    """Return only the taint of `value`, for a reader that cannot tell which hit it derives from."""
    return AbstractValue(
        may_be_search_route=value.may_be_search_route,
        unmatched_origins=value.unmatched_origins,
        matched_origins=value.matched_origins,
    )


def apply_matches(value: AbstractValue, matched_hits: frozenset[ValueName]) -> AbstractValue:
    """Mark the origins of `value` as matched if its hit is one of `matched_hits`."""
    if value.unmatched_origins and value.hit_name in matched_hits:
        return replace(
            value, unmatched_origins=frozenset(), matched_origins=value.matched_origins | value.unmatched_origins
        )
    return value


def conjoin_proofs(first: MatchProof, second: MatchProof) -> MatchProof:
    if first is None or second is None:
        return None
    return first | second


def disjoin_proofs(first: MatchProof, second: MatchProof) -> MatchProof:
    if first is None:
        return second
    if second is None:
        return first
    return first & second


def attach_path_proof(value: AbstractValue, matched_hits: frozenset[ValueName]) -> AbstractValue:
    """Return `value` with the `matched_hits` of its control flow path added to both of its proofs."""
    if not matched_hits:
        return value
    return replace(
        apply_matches(value, matched_hits),
        proof_if_true=conjoin_proofs(value.proof_if_true, matched_hits),
        proof_if_false=conjoin_proofs(value.proof_if_false, matched_hits),
    )


def join_values(first: AbstractValue, second: AbstractValue, name: ValueName) -> AbstractValue:
    """Return a value that may be `first` or `second`. Its name is `name`, unless both have the same one."""
    if first == second:
        return first
    hit_name, hit_field = _join_hits(first, second, name)
    return AbstractValue(
        name=first.name if first.name == second.name else name,
        text=_join_texts(first.text, second.text),
        number=first.number if first.number == second.number else None,
        may_be_empty=first.may_be_empty or second.may_be_empty,
        may_be_search_route=first.may_be_search_route or second.may_be_search_route,
        is_caller_dependent=first.is_caller_dependent or second.is_caller_dependent,
        unmatched_origins=first.unmatched_origins | second.unmatched_origins,
        matched_origins=first.matched_origins | second.matched_origins,
        hit_name=hit_name,
        hit_field=hit_field if hit_name else None,
        proof_if_true=disjoin_proofs(first.proof_if_true, second.proof_if_true),
        proof_if_false=disjoin_proofs(first.proof_if_false, second.proof_if_false),
    )


def _join_hits(first: AbstractValue, second: AbstractValue, name: ValueName) -> tuple[ValueName, str | None]:
    """Return the hit name and hit field common to both values. Two different whole hits become one hit, `name`."""
    # An empty or null value matches nothing, so it does not invalidate the other value's hit and field.
    nonempty_values = [value for value in (first, second) if value.text and value.number != 0]
    hit_names = {value.hit_name for value in nonempty_values if value.is_tainted}
    hit_fields = {value.hit_field for value in nonempty_values}
    hit_field = hit_fields.pop() if len(hit_fields) == 1 else None
    if len(hit_names) == 1:
        return hit_names.pop(), hit_field
    if hit_field == WHOLE_HIT:
        return name, hit_field
    return (), hit_field


def _join_texts(first: str, second: str) -> str:
    """Return the text if both are equal, or else their known common prefix followed by an unknown part."""
    if first == second:
        return first
    prefix_length = 0
    for first_character, second_character in zip(first, second, strict=False):
        if first_character != second_character:
            break
        prefix_length += 1
    return first[:prefix_length].partition(UNKNOWN_TEXT)[0] + UNKNOWN_TEXT
