"""Function summaries, and the translation of values between a caller and a callee.

A `CallContext` contains none of the caller's names or searches, only argument indexes. Calls from different functions
with equivalent arguments therefore share one context, and one `FunctionSummary`.
"""

from collections.abc import Sequence
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from verify.csource.values import (
    UNKNOWN_TEXT,
    AbstractValue,
    ArgumentOrigin,
    MatchProof,
    SearchOrigin,
    TaintOrigin,
    ValueName,
    create_element_name,
    join_values,
)

GLOBAL_CELL = "global"
STATE_CELL = "state"
ARGUMENT_CELL = "argument"
# A kind and a key: GLOBAL_CELL and a variable name, STATE_CELL and a state key, or ARGUMENT_CELL and an index.
type MemoryCell = tuple[str, str]

RETURN_VALUE_NAME: ValueName = (0,)  # the name of the join of different return values


class CallContext(Struct, frozen=True):
    function: str
    arguments: tuple[AbstractValue, ...] | None = None  # None if the caller is unknown: a root context
    matched_hits: frozenset[ValueName] = frozenset()


class DeleteFlow(Struct, frozen=True):
    origin: TaintOrigin
    is_guarded: bool
    sink: str
    sink_function: str


class FunctionSummary(Struct, frozen=True):
    return_value: AbstractValue | None = None  # None if the function is not known to return
    delete_flows: frozenset[DeleteFlow] = frozenset()
    writes: frozenset[tuple[MemoryCell, AbstractValue]] = frozenset()
    is_caller_dependent: bool = False  # a key, a limit or a guard depends on an unknown caller

    def widen_with(self, other: FunctionSummary) -> FunctionSummary:
        return FunctionSummary(
            join_return_values(self.return_value, other.return_value),
            self.delete_flows | other.delete_flows,
            self.writes | other.writes,
            self.is_caller_dependent or other.is_caller_dependent,
        )


def join_return_values(first: AbstractValue | None, second: AbstractValue | None) -> AbstractValue | None:
    if first is None:
        return second
    if second is None:
        return first
    return join_values(first, second, RETURN_VALUE_NAME)


def create_argument_name(argument_index: int) -> ValueName:
    return ((ARGUMENT_CELL, argument_index),)


class CallBinding:
    """One call of a soul function. `context` is the call as the callee sees it."""

    def __init__(
        self,
        callee: str,
        arguments: Sequence[AbstractValue],
        matched_hits: frozenset[ValueName],
        call_site: tuple[str, int],
    ) -> None:
        """`call_site` is the calling function and the offset of the call in it."""
        self._arguments = arguments
        self._call_site = call_site
        # Keyed by the caller's name; `_caller_names` is its inverse.
        self._callee_names = _assign_callee_names(arguments)
        self._caller_names = {callee_name[0]: caller_name for caller_name, callee_name in self._callee_names.items()}
        if matched_hits or any(value.proof_if_true or value.proof_if_false for value in arguments):
            self._add_element_names()
        callee_arguments = tuple(self._translate_argument(index, value) for index, value in enumerate(arguments))
        self.context = CallContext(callee, callee_arguments, self._translate_hits_to_callee(matched_hits))

    def resolve_origins(self, origin: TaintOrigin) -> frozenset[TaintOrigin]:
        """Return the caller's origins that the callee's `origin` represents."""
        if isinstance(origin, SearchOrigin):
            return frozenset([origin])
        argument = self._arguments[origin.argument_index]
        return argument.matched_origins if origin.is_matched else argument.unmatched_origins

    def translate_to_caller(self, value: AbstractValue, default_name: ValueName = ()) -> AbstractValue:
        """Return the callee's `value` in the caller's terms. The callee's own searches move to the call site."""
        hit_name: ValueName = ()
        if value.hit_name:
            hit_name = self._translate_name_to_caller(value.hit_name) or default_name
        return replace(
            value,
            name=self._translate_name_to_caller(value.name) or default_name,
            hit_name=hit_name,
            unmatched_origins=self._translate_origins_to_caller(value.unmatched_origins),
            matched_origins=self._translate_origins_to_caller(value.matched_origins),
            proof_if_true=self._translate_proof_to_caller(value.proof_if_true),
            proof_if_false=self._translate_proof_to_caller(value.proof_if_false),
        )

    def _add_element_names(self) -> None:
        """Map `a[b]` for each pair of arguments, so that a proof about `hits[i]` holds within `callee(hits, i)`."""
        argument_names = [value.name for value in self._arguments if value.name]
        element_names = {}
        for collection, index in product(argument_names, repeat=2):
            callee_name = create_element_name(self._callee_names[collection], self._callee_names[index])
            element_names[create_element_name(collection, index)] = callee_name
        self._callee_names = element_names | self._callee_names

    def _translate_argument(self, index: int, value: AbstractValue) -> AbstractValue:
        return replace(
            value,
            name=self._callee_names.get(value.name, ()),
            hit_name=self._callee_names.get(value.hit_name, ()),
            unmatched_origins=frozenset(ArgumentOrigin(index, False, origin.key) for origin in value.unmatched_origins),
            matched_origins=frozenset([ArgumentOrigin(index, True)] if value.matched_origins else []),
            proof_if_true=self._translate_proof_to_callee(value.proof_if_true),
            proof_if_false=self._translate_proof_to_callee(value.proof_if_false),
        )

    def _translate_hits_to_callee(self, hits: frozenset[ValueName]) -> frozenset[ValueName]:
        return frozenset(self._callee_names[hit] for hit in hits if hit in self._callee_names)

    def _translate_proof_to_callee(self, proof: MatchProof) -> MatchProof:
        if not proof:
            return proof
        return self._translate_hits_to_callee(proof)

    def _translate_proof_to_caller(self, proof: MatchProof) -> MatchProof:
        if not proof:
            return proof
        return frozenset(filter(None, map(self._translate_name_to_caller, proof)))

    def _translate_origins_to_caller(self, origins: frozenset[TaintOrigin]) -> frozenset[TaintOrigin]:
        searches = {relocate_search(origin, *self._call_site) for origin in origins if isinstance(origin, SearchOrigin)}
        argument_origins = [self.resolve_origins(origin) for origin in origins if isinstance(origin, ArgumentOrigin)]
        return frozenset(searches).union(*argument_origins)

    def _translate_name_to_caller(self, callee_name: ValueName) -> ValueName:
        """Return the empty name if `callee_name` is local to the callee. A string part is valid in any function."""
        if not all(isinstance(part, str) or part in self._caller_names for part in callee_name):
            return ()
        caller_name: ValueName = ()
        for part in callee_name:
            caller_name += self._caller_names.get(part, (part,))
        return caller_name


def _assign_callee_names(arguments: Sequence[AbstractValue]) -> dict[ValueName, ValueName]:
    """Map each distinct name and hit name of `arguments` to a name that depends only on its index."""
    caller_names = [value.name for value in arguments] + [value.hit_name for value in arguments]
    callee_names: dict[ValueName, ValueName] = {}
    for index, name in enumerate(caller_names):
        if name:
            callee_names.setdefault(name, create_argument_name(index))
    return callee_names


def relocate_search(search: SearchOrigin, function: str, offset: int) -> SearchOrigin:
    return replace(search, function=function, offset=offset)


def generalize_context(context: CallContext) -> CallContext:
    """Return a context that subsumes `context`, without the constants, keys and proofs of its arguments."""
    return replace(context, arguments=tuple(map(_generalize_argument, context.arguments or ())))


def _generalize_argument(value: AbstractValue) -> AbstractValue:
    return replace(
        value,
        text=UNKNOWN_TEXT,
        number=None,
        may_be_empty=value.may_be_empty or value.number == 0,
        unmatched_origins=frozenset(replace(origin, key=UNKNOWN_TEXT) for origin in value.unmatched_origins),
        proof_if_true=frozenset(),
        proof_if_false=frozenset(),
    )
