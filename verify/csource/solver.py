"""The interprocedural worklist solver. It summarizes functions on demand, starting from those that search.

Invariants:
- Summaries and memory cells only grow, and the solver runs until none changes or the step budget is exhausted.
- A context that reads a summary, a cell or a function's relevance is a dependent of it, and is analyzed again when
  that changes.
- Only root contexts, whose caller is unknown, write to the global and state cells.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from verify.csource.dataflow import DataflowAnalysis
from verify.csource.index import FunctionIndex
from verify.csource.summary import (
    ARGUMENT_CELL,
    GLOBAL_CELL,
    STATE_CELL,
    CallContext,
    FunctionSummary,
    MemoryCell,
    generalize_context,
)
from verify.csource.trampoline import Task, run_trampoline
from verify.csource.values import UNKNOWN_TEXT, UNKNOWN_VALUE, AbstractValue, combine_taint

MAX_ANALYSIS_STEP_COUNT = 3_000_000  # instructions interpreted; beyond it the audit reports an analysis gap
# Beyond this many contexts, a function's constant arguments are treated as unknown. An exporting function has the
# higher limit, because its constant arguments are the search keys that the audit reports.
MAX_SEARCH_CONTEXT_COUNT = 256
MAX_CONTEXT_COUNT = 16


class AnalysisBudgetError(Exception):
    """The analysis exceeded MAX_ANALYSIS_STEP_COUNT."""


class Solver:
    def __init__(self, index: FunctionIndex) -> None:
        self._index = index
        self._summaries: dict[CallContext, FunctionSummary] = {}
        self._context_counts: Counter[str] = Counter()
        self._cells: dict[MemoryCell, AbstractValue] = {}
        # Keyed by a context, a function name, a global cell, or STATE_CELL for all state. Each value is an ordered set.
        self._dependents: dict[Hashable, dict[CallContext, None]] = defaultdict(dict)
        self._worklist: deque[CallContext] = deque()
        self._queued_contexts: set[CallContext] = set()
        self._step_count = 0
        # Functions whose callers must be analyzed too: they pass a search result out, or take their key as an argument.
        self.exporting_functions: set[str] = set()

    def solve_contexts(self, contexts: Iterable[CallContext]) -> None:
        self._enqueue_contexts(contexts)
        while self._worklist:
            context = self._worklist.popleft()
            self._queued_contexts.remove(context)
            run_trampoline(self._update_summary(context))

    def get_root_summaries(self) -> dict[str, FunctionSummary]:
        """Return the summary for an unknown caller of each function that has one."""
        return {context.function: summary for context, summary in self._summaries.items() if context.arguments is None}

    def get_analyzed_functions(self) -> set[str]:
        return {context.function for context in self._summaries}

    def compute_summary(self, context: CallContext) -> FunctionSummary:
        self.solve_contexts([context])
        return self._summaries[context]

    def is_defined(self, function: str) -> bool:
        return function in self._index.outline.functions

    def is_relevant(self, function: str, dependent: CallContext) -> bool:
        """Return whether a call of `function` needs a summary even if no argument is tracked."""
        self._dependents[function][dependent] = None
        return function in self.exporting_functions or self._index.can_return_constant(function)

    def summarize_call(self, context: CallContext, dependent: CallContext) -> Task[FunctionSummary]:
        is_exporting = context.function in self.exporting_functions
        max_context_count = MAX_SEARCH_CONTEXT_COUNT if is_exporting else MAX_CONTEXT_COUNT
        if context not in self._summaries and self._context_counts[context.function] >= max_context_count:
            context = generalize_context(context)
        if context not in self._summaries:
            self._context_counts[context.function] += 1
            yield self._update_summary(context)
        self._dependents[context][dependent] = None
        return self._summaries[context]

    def read_cell(self, cell: MemoryCell, dependent: CallContext) -> AbstractValue:
        kind, key = cell
        if kind == STATE_CELL:
            self._dependents[STATE_CELL][dependent] = None
            return combine_taint(
                value
                for (stored_kind, stored_key), value in self._cells.items()
                if stored_kind == STATE_CELL and _may_keys_alias(stored_key, key)
            )
        self._dependents[cell][dependent] = None
        constant = self._index.get_constant_value(key)
        stored_value = self._cells.get(cell, UNKNOWN_VALUE)
        return replace(
            constant,
            may_be_search_route=constant.may_be_search_route or stored_value.may_be_search_route,
            unmatched_origins=stored_value.unmatched_origins,
            matched_origins=stored_value.matched_origins,
        )

    def consume_budget(self, step_count: int) -> None:
        self._step_count += step_count
        if self._step_count > MAX_ANALYSIS_STEP_COUNT:
            raise AnalysisBudgetError

    def _update_summary(self, context: CallContext) -> Task[None]:
        # A recursive call reads the previous summary, initially empty, and is analyzed again when that grows.
        previous_summary = self._summaries.setdefault(context, FunctionSummary())
        analysis = DataflowAnalysis(self, self._index.get_lowered_body(context.function), context)
        computed_summary = yield analysis.compute_summary()
        summary = previous_summary.widen_with(computed_summary)
        if summary != previous_summary:
            self._summaries[context] = summary
            self._enqueue_contexts(self._dependents[context])
            if context.arguments is None:
                self._propagate_root_summary(context.function, summary)

    def _propagate_root_summary(self, function: str, summary: FunctionSummary) -> None:
        """Apply the writes of `summary`, and enqueue the callers of `function` if it becomes an exporting function."""
        # Direct callers repeat a caller-dependent write with the actual arguments, which is more precise.
        defers_writes = bool(
            summary.is_caller_dependent and summary.writes and self._index.find_direct_only_callers(function)
        )
        if not defers_writes:
            for cell, value in summary.writes:
                self._write_cell(cell, value)
        if function not in self.exporting_functions and (defers_writes or _affects_callers(summary)):
            self.exporting_functions.add(function)
            self._enqueue_contexts(self._dependents[function])
            self._enqueue_new_roots(self._index.find_referencing_functions(function))

    def _write_cell(self, cell: MemoryCell, value: AbstractValue) -> None:
        """Add the taint of `value` to a global or state cell, and enqueue the cell's readers if it changed."""
        kind, key = cell
        if kind == ARGUMENT_CELL:
            return
        old_value = self._cells.get(cell, UNKNOWN_VALUE)
        new_value = replace(combine_taint([old_value, value]), hit_name=())
        if new_value == old_value:
            return
        self._cells[cell] = new_value
        if kind == GLOBAL_CELL:
            self._enqueue_contexts(self._dependents[cell])
            # A static local is named `function.variable`.
            self._enqueue_new_roots(self._index.find_referencing_functions(key.partition(".")[0]))
        else:
            self._enqueue_contexts(self._dependents[STATE_CELL])
            self._enqueue_new_roots(self._index.find_state_readers(key))

    def _enqueue_new_roots(self, functions: Iterable[str]) -> None:
        self._enqueue_contexts(context for context in map(CallContext, functions) if context not in self._summaries)

    def _enqueue_contexts(self, contexts: Iterable[CallContext]) -> None:
        for context in contexts:
            if context not in self._queued_contexts:
                self._queued_contexts.add(context)
                self._worklist.append(context)


def _affects_callers(summary: FunctionSummary) -> bool:
    """Return whether the function passes a tracked value to its caller, or has a delete that depends on its caller."""
    if summary.return_value and summary.return_value.is_tracked:
        return True
    if any(kind == ARGUMENT_CELL for (kind, _), _ in summary.writes):
        return True
    return summary.is_caller_dependent and bool(summary.delete_flows)


def _may_keys_alias(first: str, second: str) -> bool:
    """Return whether two state keys, each of which may have unknown parts, can be equal at run time."""
    return first == second or any(
        UNKNOWN_TEXT in pattern and key.startswith(pattern.partition(UNKNOWN_TEXT)[0])
        for pattern, key in ((first, second), (second, first))
    )
