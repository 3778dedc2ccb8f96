"""Abstract interpretation of one function in one call context.

A pass interprets the instructions in order. A forward jump leaves its state pending at the target label. A backward
jump records the variables that the loop changes, and passes repeat until no loop carries a new value to its header.

Invariants:
- A `PathState` holds only what is true on every path to the current instruction. None means unreachable.
- A value that a loop changes has a new name at the loop header, so a proof never applies to the next iteration.
- A variable whose address is taken keeps only its taint, and has a new name at each read.
- The delete flows and writes of the summary are those of the last pass.
"""

from collections import defaultdict
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from verify.csource import operations
from verify.csource.instructions import JUMP_OPCODES, LOCAL_MARKER, Instruction, LoweredBody
from verify.csource.literals import parse_c_integer
from verify.csource.summary import (
    ARGUMENT_CELL,
    GLOBAL_CELL,
    STATE_CELL,
    CallBinding,
    CallContext,
    DeleteFlow,
    FunctionSummary,
    MemoryCell,
    create_argument_name,
    join_return_values,
    relocate_search,
)
from verify.csource.trampoline import Task
from verify.csource.values import (
    UNKNOWN_VALUE,
    WHOLE_HIT,
    AbstractValue,
    MatchProof,
    SearchOrigin,
    TaintOrigin,
    ValueName,
    apply_matches,
    attach_path_proof,
    combine_taint,
    create_number_value,
    erase_identity,
    join_values,
)
from verify.runtime.builtins import DELETE_BUILTINS


class InterproceduralSolver(Protocol):
    """What the analysis of one function needs from the analysis of the whole soul."""

    def is_defined(self, function: str) -> bool: ...
    def is_relevant(self, function: str, dependent: CallContext) -> bool: ...
    def summarize_call(self, context: CallContext, dependent: CallContext) -> Task[FunctionSummary]: ...
    def read_cell(self, cell: MemoryCell, dependent: CallContext) -> AbstractValue: ...
    def consume_budget(self, step_count: int) -> None: ...


class PathState(Struct):
    variables: dict[str, AbstractValue]
    matched_hits: frozenset[ValueName]

    def assume_proof(self, proof: MatchProof) -> PathState | None:
        """Return a copy of this state in which `proof` holds, or None if that branch is unreachable."""
        if proof is None:
            return None
        if proof <= self.matched_hits:
            return PathState(dict(self.variables), self.matched_hits)
        variables = {variable: apply_matches(value, proof) for variable, value in self.variables.items()}
        return PathState(variables, self.matched_hits | proof)

    def merge_with(self, other: PathState | None, label: str) -> PathState:
        if other is None:
            return self
        variables = other.variables | self.variables
        for variable, other_value in other.variables.items():
            own_value = variables[variable]
            if own_value is not other_value:  # most variables are the same object on both paths, and need no join
                variables[variable] = join_values(
                    attach_path_proof(own_value, self.matched_hits),
                    attach_path_proof(other_value, other.matched_hits),
                    ((label, variable),),
                )
        return PathState(variables, self.matched_hits & other.matched_hits)


class DataflowAnalysis:
    def __init__(self, solver: InterproceduralSolver, body: LoweredBody, context: CallContext) -> None:
        self._solver = solver
        self._body = body
        self._context = context
        self._values = [UNKNOWN_VALUE] * len(body.instructions)  # by instruction index
        self._loop_carried_values: dict[str, dict[str, AbstractValue]] = defaultdict(dict)  # by label, then variable
        self._reassigned_variables: set[tuple[str, str]] = set()  # a loop's label, and a variable that it reassigns
        self._needs_another_pass = True
        self._is_caller_dependent = False
        # Each pass resets the remaining attributes.
        self._pending_states: dict[str, PathState] = {}  # by the label of a forward jump
        self._loop_header_variables: dict[str, dict[str, AbstractValue]] = {}  # by label
        self._delete_flows: set[DeleteFlow] = set()
        self._writes: set[tuple[MemoryCell, AbstractValue]] = set()
        self._return_value: AbstractValue | None = None

    def compute_summary(self) -> Task[FunctionSummary]:
        while self._needs_another_pass:
            self._solver.consume_budget(len(self._body.instructions))
            self._needs_another_pass = False
            self._pending_states = {}
            self._loop_header_variables = {}
            self._delete_flows = set()
            self._writes = set()
            self._return_value = None
            yield from self._run_pass()
        return FunctionSummary(
            self._return_value, frozenset(self._delete_flows), frozenset(self._writes), self._is_caller_dependent
        )

    def _create_entry_state(self) -> PathState:
        parameters = self._body.parameters
        arguments = self._context.arguments
        if arguments is None:
            arguments = tuple(AbstractValue(name, is_caller_dependent=True) for name in self._get_argument_names())
        if parameters and parameters[-1].startswith("..."):
            fixed_count = len(parameters) - 1
            arguments = (*arguments[:fixed_count], erase_identity(combine_taint(arguments[fixed_count:])))
        state = PathState({}, self._context.matched_hits)
        for parameter, value in zip(parameters, arguments, strict=False):
            self._assign_variable(state, parameter, value)
        return state

    def _get_argument_names(self) -> list[ValueName]:
        if self._context.arguments is None:
            return [create_argument_name(index) for index in range(len(self._body.parameters))]
        return [value.name for value in self._context.arguments]

    def _run_pass(self) -> Task[None]:
        state: PathState | None = self._create_entry_state()
        for index, instruction in enumerate(self._body.instructions):
            if instruction.opcode == "label":
                state = self._enter_label(state, instruction.name)
                continue
            if state is None:
                continue
            inputs = [apply_matches(self._values[source], state.matched_hits) for source in instruction.input_indexes]
            if instruction.opcode in JUMP_OPCODES:
                state = self._evaluate_jump(state, instruction, inputs)
            elif instruction.opcode == "return":
                returned_value = attach_path_proof(inputs[0], state.matched_hits)
                self._return_value = join_return_values(self._return_value, returned_value)
                state = None
            elif instruction.opcode == "call":
                result = yield from self._evaluate_call(state, instruction, inputs, (index,))
                if result is None:
                    state = None
                else:
                    self._values[index] = result
            else:
                self._values[index] = self._evaluate_instruction(state, instruction, inputs, (index,))

    def _enter_label(self, state: PathState | None, label: str) -> PathState | None:
        if label in self._pending_states:
            state = self._pending_states.pop(label).merge_with(state, label)
        if state is not None and label in self._body.loop_labels:
            self._apply_loop_carried_values(state, label)
            self._loop_header_variables[label] = dict(state.variables)
        return state

    def _evaluate_jump(
        self, state: PathState, instruction: Instruction, inputs: list[AbstractValue]
    ) -> PathState | None:
        """Pass the state of the taken branch to the target label, and return the fall-through state."""
        if instruction.opcode == "jump":
            self._jump_to_label(state, instruction.name)
            return None
        true_state = state.assume_proof(inputs[0].proof_if_true)
        false_state = state.assume_proof(inputs[0].proof_if_false)
        if instruction.opcode == "if":
            self._jump_to_label(true_state, instruction.name)
            return false_state
        self._jump_to_label(false_state, instruction.name)
        return true_state

    def _jump_to_label(self, state: PathState | None, label: str) -> None:
        if state is None:
            return
        if label in self._loop_header_variables:
            self._record_back_edge(state, label)
        else:
            self._pending_states[label] = state.merge_with(self._pending_states.get(label), label)

    def _apply_loop_carried_values(self, state: PathState, label: str) -> None:
        """Join the values of earlier iterations into `state`, renamed so that no earlier proof applies to them."""
        for variable, carried_value in self._loop_carried_values[label].items():
            entry_value = state.variables.get(variable)
            if entry_value is None:
                continue
            name: ValueName = ((label, variable, "loop"),)
            value = join_values(entry_value, carried_value, name)
            is_whole_hit = value.hit_field == WHOLE_HIT
            state.variables[variable] = replace(
                value,
                name=name if (label, variable) in self._reassigned_variables else entry_value.name,
                hit_name=name if is_whole_hit else (),
                hit_field=WHOLE_HIT if is_whole_hit else None,
                proof_if_true=frozenset(),
                proof_if_false=frozenset(),
            )

    def _record_back_edge(self, state: PathState, label: str) -> None:
        """Record each variable that the loop at `label` changed, and request another pass if that is new."""
        carried_values = self._loop_carried_values[label]
        for variable, header_value in self._loop_header_variables[label].items():
            value = state.variables[variable]
            is_reassigned = value.name != header_value.name
            if not is_reassigned and _is_subsumed(value, header_value):
                continue
            widened_value = join_values(carried_values.get(variable, value), value, (label,))
            if widened_value != carried_values.get(variable):
                self._needs_another_pass = True
            carried_values[variable] = widened_value
            if is_reassigned and (label, variable) not in self._reassigned_variables:
                self._reassigned_variables.add((label, variable))
                self._needs_another_pass = True

    def _evaluate_instruction(
        self, state: PathState, instruction: Instruction, inputs: list[AbstractValue], name: ValueName
    ) -> AbstractValue:
        match instruction.opcode:
            case "text":
                return operations.create_string_value(instruction.name, name)
            case "number":
                number = parse_c_integer(instruction.name)
                return AbstractValue(name) if number is None else create_number_value(number)
            case "read":
                return self._read_variable(state, instruction, name)
            case "address":
                target = state.variables.get(instruction.name, inputs[0])
                return replace(erase_identity(inputs[0]), name=target.name or name)
            case "assign":
                self._assign_variable(state, instruction.name, inputs[0])
            case "store":
                self._store_through_variable(state, instruction.name, inputs[0])
            case _:
                return operations.evaluate_operator(instruction.name, inputs, name)
        return UNKNOWN_VALUE

    def _read_variable(self, state: PathState, instruction: Instruction, name: ValueName) -> AbstractValue:
        variable = instruction.name
        if LOCAL_MARKER not in variable:
            cell = (GLOBAL_CELL, variable)
            return self._read_cell(cell, instruction.offset, (cell, *name))
        value = state.variables.get(variable, UNKNOWN_VALUE)
        if variable in self._body.escaped_variables or not value.name:
            return replace(value, name=name)
        return value

    def _assign_variable(self, state: PathState, variable: str, value: AbstractValue) -> None:
        if LOCAL_MARKER not in variable:
            self._record_write((GLOBAL_CELL, variable), value)
        elif variable in self._body.escaped_variables:
            state.variables[variable] = replace(erase_identity(value), name=((variable,),))
            _taint_aliases(state, variable, value)
        else:
            state.variables[variable] = value

    def _store_through_variable(self, state: PathState, variable: str, value: AbstractValue) -> None:
        """Add `value` to the memory that `variable` points to, which may belong to a global or to the caller."""
        if variable and LOCAL_MARKER not in variable:
            self._record_write((GLOBAL_CELL, variable), value)
        target = state.variables.get(variable)
        if target is None:
            return
        _taint_aliases(state, variable, value)
        match target.name:
            case ((str(kind), str(global_variable)), *_) if kind == GLOBAL_CELL:
                self._record_write((GLOBAL_CELL, global_variable), value)
        bindings = zip(self._body.parameters, self._get_argument_names(), strict=False)
        for index, (parameter, argument_name) in enumerate(bindings):
            if parameter == variable or argument_name == target.name:
                self._record_write((ARGUMENT_CELL, str(index)), value)

    def _record_write(self, cell: MemoryCell, value: AbstractValue) -> None:
        if value.is_tracked:
            self._writes.add((cell, erase_identity(value)))

    def _read_cell(self, cell: MemoryCell, offset: int, name: ValueName) -> AbstractValue:
        """Return the value of `cell`, with its searches relocated to the read at `offset`."""
        value = self._solver.read_cell(cell, self._context)
        return replace(
            value,
            name=name,
            unmatched_origins=self._relocate_searches(value.unmatched_origins, offset),
            matched_origins=self._relocate_searches(value.matched_origins, offset),
        )

    def _relocate_searches(self, origins: frozenset[TaintOrigin], offset: int) -> frozenset[TaintOrigin]:
        function = self._context.function
        return frozenset(
            relocate_search(origin, function, offset) for origin in origins if isinstance(origin, SearchOrigin)
        )

    def _evaluate_call(
        self, state: PathState, call: Instruction, arguments: list[AbstractValue], name: ValueName
    ) -> Task[AbstractValue | None]:
        """Return the result of `call`, or None if it is not known to return."""
        if not self._solver.is_defined(call.name):
            return self._evaluate_builtin_call(state, call, arguments, name)
        has_tracked_argument = any(value.is_tracked for value in arguments)
        if not has_tracked_argument and not self._solver.is_relevant(call.name, self._context):
            return AbstractValue(name)
        binding = CallBinding(call.name, arguments, state.matched_hits, (self._context.function, call.offset))
        summary: FunctionSummary = yield self._solver.summarize_call(binding.context, self._context)
        self._apply_callee_effects(state, call, binding, summary)
        if summary.return_value is None:
            return None
        return binding.translate_to_caller(summary.return_value, name)

    def _apply_callee_effects(
        self, state: PathState, call: Instruction, binding: CallBinding, summary: FunctionSummary
    ) -> None:
        self._is_caller_dependent |= summary.is_caller_dependent
        for flow in summary.delete_flows:
            self._delete_flows.update(replace(flow, origin=origin) for origin in binding.resolve_origins(flow.origin))
        for cell, value in summary.writes:
            kind, key = cell
            if kind != ARGUMENT_CELL:
                self._record_write(cell, binding.translate_to_caller(value))
            elif int(key) < len(call.argument_variables):
                variable = call.argument_variables[int(key)]
                self._store_through_variable(state, variable, binding.translate_to_caller(value))

    def _evaluate_builtin_call(
        self, state: PathState, call: Instruction, arguments: list[AbstractValue], name: ValueName
    ) -> AbstractValue | None:
        builtin = call.name
        if builtin in DELETE_BUILTINS:
            self._record_delete_flows(builtin, combine_taint(arguments))
            return AbstractValue(name)
        has_caller_dependent_argument = any(value.is_caller_dependent for value in arguments)
        if key_and_limit := operations.extract_search_arguments(builtin, arguments):
            self._is_caller_dependent |= has_caller_dependent_argument
            search = SearchOrigin(self._context.function, call.offset, builtin, *key_and_limit)
            return AbstractValue(name, unmatched_origins=frozenset([search]))
        if operations.NORETURN_FUNCTION_PATTERN.fullmatch(builtin):
            return None
        if builtin.startswith("state_get") and arguments:
            stored_value = self._read_cell((STATE_CELL, arguments[0].text), call.offset, name)
            self._is_caller_dependent |= arguments[0].is_caller_dependent and stored_value.is_tracked
            return combine_taint([stored_value, *arguments[1:]], name)
        self._apply_builtin_writes(state, call, arguments)
        result = operations.evaluate_builtin(builtin, arguments, name)
        if result.proof_if_true or result.proof_if_false:
            self._is_caller_dependent |= has_caller_dependent_argument
        return result

    def _record_delete_flows(self, builtin: str, target: AbstractValue) -> None:
        for origin in target.unmatched_origins | target.matched_origins:
            is_guarded = origin not in target.unmatched_origins
            self._delete_flows.add(DeleteFlow(origin, is_guarded, builtin, self._context.function))

    def _apply_builtin_writes(self, state: PathState, call: Instruction, arguments: list[AbstractValue]) -> None:
        if call.name == "state_set" and len(arguments) == 2:
            key, value = arguments
            self._record_write((STATE_CELL, key.text), value)
            self._is_caller_dependent |= key.is_caller_dependent and value.is_tracked
        elif arguments and operations.WRITES_FIRST_ARGUMENT_PATTERN.fullmatch(call.name):
            self._store_through_variable(state, call.argument_variables[0], combine_taint(arguments[1:]))


def _is_subsumed(value: AbstractValue, header_value: AbstractValue) -> bool:
    """Return whether `value` has the text of `header_value`, and no taint that `header_value` lacks."""
    return (
        value.unmatched_origins <= header_value.unmatched_origins
        and value.matched_origins <= header_value.matched_origins | header_value.unmatched_origins
        and value.text == header_value.text
        and value.may_be_search_route == header_value.may_be_search_route
    )


def _taint_aliases(state: PathState, variable: str, value: AbstractValue) -> None:
    """Add the taint of `value` to `variable`, and to each non-constant variable whose value has the same name."""
    name = state.variables[variable].name
    for other_variable, other_value in state.variables.items():
        if other_variable == variable or (name and other_value.name == name and other_value.number is None):
            tainted_value = erase_identity(combine_taint([other_value, value]))
            state.variables[other_variable] = replace(tainted_value, name=other_value.name)
