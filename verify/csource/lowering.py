"""Lower the syntax tree of one function to a flat list of instructions.

Invariants:
- Each `_lower_*` method emits the instructions of a node, and returns the index of the one that holds its value.
- Each declaration of a local variable gets a unique name, so the instructions have no scopes.
- A construct that cannot be represented sets `unsupported_reason`, which the audit reports as an analysis gap.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import ClassVar

from tree_sitter import Node

from verify.csource.instructions import JUMP_OPCODES, LOCAL_MARKER, NO_VALUE_INDEX, Instruction, LoweredBody, Opcode
from verify.csource.literals import unescape_c_string
from verify.csource.trampoline import Task, run_trampoline

# The value of these nodes is the value of their last child.
_TRANSPARENT_TYPES = ("parenthesized_expression", "expression_statement", "comma_expression", "extension_expression")
_UNEVALUATED_TYPES = ("sizeof_expression", "alignof_expression", "type_definition", "type_descriptor", "preproc_call")
_KEYWORD_NUMBERS = frozendict(true="1", false="0", null="0")
# By node type, the field that leads to the variable that the expression points into.
_BASE_FIELDS = frozendict(
    cast_expression="value",
    pointer_expression="argument",
    subscript_expression="argument",
    field_expression="argument",
    binary_expression="left",
)


def lower_function(tree: Node, function: str, is_value: Callable[[str], bool]) -> LoweredBody:
    """Return the instructions of `function`, whose syntax tree is `tree`.

    `is_value` tells a file-scope variable or function from a type. The grammar cannot: `(a)(b)` is a cast or a call.
    """
    builder = _InstructionBuilder(function, is_value)
    run_trampoline(builder.lower_node(tree))
    instructions = builder.instructions
    jump_targets = _resolve_jump_targets(instructions)
    loop_ends = {target: source for source, target in jump_targets.items() if target is not None and target < source}
    unsupported_reason = builder.unsupported_reason
    if tree.has_error:
        unsupported_reason = "syntax that the audit cannot parse"
    elif not unsupported_reason and _has_unsupported_jump(jump_targets, loop_ends):
        unsupported_reason = "a jump that the audit cannot follow"
    return LoweredBody(
        parameters=tuple(builder.parameters),
        instructions=tuple(instructions),
        escaped_variables=frozenset(builder.escaped_variables),
        loop_labels=frozenset(instructions[start].name for start in loop_ends),
        unsupported_reason=unsupported_reason,
    )


def _resolve_jump_targets(instructions: Sequence[Instruction]) -> dict[int, int | None]:
    """Map the index of each jump to the index of its label, or to None if there is no such label."""
    label_indexes = {
        instruction.name: index for index, instruction in enumerate(instructions) if instruction.opcode == "label"
    }
    return {
        index: label_indexes.get(instruction.name)
        for index, instruction in enumerate(instructions)
        if instruction.opcode in JUMP_OPCODES
    }


def _has_unsupported_jump(jump_targets: Mapping[int, int | None], loop_ends: Mapping[int, int]) -> bool:
    """Return whether a jump has no label, or enters a loop other than through its header."""
    for source, target in jump_targets.items():
        if target is None:
            return True
        if any(start < target <= end and not start <= source <= end for start, end in loop_ends.items()):
            return True
    return False


def _get_text(node: Node | None) -> str:
    if node is None:
        return ""
    return (node.text or b"").decode(errors="replace")


def _get_first_named_child(node: Node) -> Node | None:
    return next(iter(node.named_children), None)


def _get_declarator_chain(node: Node | None) -> list[Node]:
    """Return `node` and the declarators nested in it, down to the declared name."""
    chain = []
    while node:
        chain.append(node)
        node = node.child_by_field_name("declarator") or _get_first_named_child(node)
    return chain


class _InstructionBuilder:
    def __init__(self, function: str, is_value: Callable[[str], bool]) -> None:
        self.instructions = [Instruction("operator")]  # at NO_VALUE_INDEX
        self.parameters: list[str] = []
        self.escaped_variables: set[str] = set()
        self.unsupported_reason: str | None = None
        self._function = function
        self._is_value = is_value
        self._scope: dict[str, str] = {}  # from a source name to a unique name
        self._name_counter = count()
        self._break_labels: list[str] = []
        self._continue_labels: list[str] = []
        self._pending_case_labels: list[list[str]] = []  # for each enclosing switch, in reverse source order

    def lower_node(self, node: Node | None) -> Task[int]:
        while node and node.type == "cast_expression":
            node = node.child_by_field_name("value")
        if node is None or node.type in _UNEVALUATED_TYPES:
            return NO_VALUE_INDEX
        leaf_index = self._emit_leaf(node)
        if leaf_index is not None:
            return leaf_index
        lowering_method = self._LOWERING_METHODS.get(node.type, _InstructionBuilder._lower_generic_node)
        value_index: int = yield lowering_method(self, node)
        return value_index

    def _emit_instruction(
        self, opcode: Opcode, name: str = "", *input_indexes: int, offset: int = 0, variables: tuple[str, ...] = ()
    ) -> int:
        self.instructions.append(Instruction(opcode, name, input_indexes, offset, variables))
        return len(self.instructions) - 1

    def _emit_leaf(self, node: Node) -> int | None:
        """Emit the instruction for an identifier, a literal, `break`, `continue` or `goto`. Otherwise return None."""
        match node.type:
            case "identifier":
                return self._emit_instruction("read", self._resolve_variable(node), offset=node.start_byte)
            case "number_literal":
                return self._emit_instruction("number", _get_text(node))
            case "true" | "false" | "null":
                return self._emit_instruction("number", _KEYWORD_NUMBERS[node.type])
            case "string_literal":
                contents = (node.text or b"").partition(b'"')[2][:-1]
                return self._emit_instruction("text", unescape_c_string(contents))
            case "break_statement" | "continue_statement" | "goto_statement":
                return self._emit_instruction("jump", self._get_jump_label(node))
        return None

    def _emit_write(self, target: Node | None, value_index: int) -> None:
        while target and target.type == "parenthesized_expression":
            target = target.named_child(0)
        opcode: Opcode = "assign" if target and target.type == "identifier" else "store"
        self._emit_instruction(opcode, self._find_base_variable(target), value_index)

    def _get_jump_label(self, node: Node) -> str:
        if node.type == "break_statement" and self._break_labels:
            return self._break_labels[-1]
        if node.type == "continue_statement" and self._continue_labels:
            return self._continue_labels[-1]
        return _get_text(node.child_by_field_name("label"))

    def _create_unique_name(self, prefix: str = "") -> str:
        return f"{prefix}{LOCAL_MARKER}{next(self._name_counter)}"

    def _resolve_variable(self, node: Node) -> str:
        name = _get_text(node)
        return self._scope.get(name, name)

    def _is_cast(self, node: Node | None) -> bool:
        """Return whether `node` is `(type)` or `(type)(type)`, misparsed as an expression."""
        while node and node.type == "call_expression" and self._is_cast(node.child_by_field_name("arguments")):
            node = node.child_by_field_name("function")
        if not node or node.type not in ("parenthesized_expression", "argument_list") or node.named_child_count != 1:
            return False
        child = node.named_children[0]
        if child.type != "identifier":
            return False
        name = _get_text(child)
        return name not in self._scope and not self._is_value(name)

    def _find_base_variable(self, node: Node | None) -> str:
        """Return the variable that an expression such as `&a.b[i]` points into, or "" if there is none."""
        while node and node.type != "identifier":
            if node.type == "parenthesized_expression":
                node = node.named_child(0)
            elif node.type == "call_expression" and self._is_cast(node.children[0]):
                node = _get_first_named_child(node.children[-1])
            elif node.type == "binary_expression" and self._is_cast(node.children[0]):
                node = node.children[-1]
            elif node.type in _BASE_FIELDS:
                node = node.child_by_field_name(_BASE_FIELDS[node.type])
            else:
                return ""
        return self._resolve_variable(node) if node else ""

    def _lower_field(self, node: Node, field_name: str) -> Task[int]:
        return self.lower_node(node.child_by_field_name(field_name))

    def _lower_children(self, node: Node) -> Task[list[int]]:
        value_indexes = []
        for child in node.named_children:
            value_index = yield self.lower_node(child)
            value_indexes.append(value_index)
        return value_indexes

    def _lower_generic_node(self, node: Node) -> Task[int]:
        """Lower a node without a method of its own as an operator on its children."""
        operands = yield from self._lower_children(node)
        if not operands:
            return NO_VALUE_INDEX
        if node.type in _TRANSPARENT_TYPES:
            return operands[-1]
        return self._emit_instruction("operator", node.type, *operands)

    def _lower_address_of(self, operand: Node) -> Task[int]:
        variable = self._find_base_variable(operand)
        self.escaped_variables.add(variable)
        value_index = yield self.lower_node(operand)
        return self._emit_instruction("address", variable, value_index)

    def _lower_function_definition(self, node: Node) -> Task[int]:
        if len(self.instructions) > 1:
            self.unsupported_reason = "a nested function"
            return NO_VALUE_INDEX
        parameter_lists = [declarator.child_by_field_name("parameters") for declarator in _get_declarator_chain(node)]
        innermost_list = next(filter(None, reversed(parameter_lists)), None)
        if innermost_list:
            for parameter in innermost_list.named_children:
                name = _get_text(_get_declarator_chain(parameter)[-1])
                self._scope[name] = self._create_unique_name(name)
                self.parameters.append(self._scope[name])
        yield self._lower_field(node, "body")
        return self._emit_instruction("return", "", NO_VALUE_INDEX)

    def _lower_block(self, node: Node) -> Task[int]:
        outer_scope = self._scope
        self._scope = dict(outer_scope)
        value_indexes = yield from self._lower_children(node)
        self._scope = outer_scope
        return value_indexes[-1] if value_indexes else NO_VALUE_INDEX

    def _lower_declaration(self, node: Node) -> Task[int]:
        storage_classes = {_get_text(child) for child in node.children if child.type == "storage_class_specifier"}
        for declarator in node.children_by_field_name("declarator"):
            chain = _get_declarator_chain(declarator)
            name = _get_text(chain[-1])
            is_function = len(chain) > 1 and chain[-2].type == "function_declarator"
            if is_function or "extern" in storage_classes:
                self._scope.pop(name, None)
                continue
            value_index = yield self._lower_field(declarator, "value")
            if value_index == NO_VALUE_INDEX:
                value_index = self._emit_instruction("operator")  # a distinct unknown value
            if "static" in storage_classes:
                self._scope[name] = f"{self._function}.{name}"  # analyzed as a global
            else:
                self._scope[name] = self._create_unique_name(name)
            self._emit_instruction("assign", self._scope[name], value_index)
        return NO_VALUE_INDEX

    def _lower_assignment(self, node: Node) -> Task[int]:
        target = node.children[0]
        operator = node.children[1].type
        value_index: int = yield self.lower_node(node.children[-1])
        if operator != "=":
            old_value_index = yield self.lower_node(target)
            value_index = self._emit_instruction("operator", operator.removesuffix("="), old_value_index, value_index)
        elif target.type != "identifier":
            yield self.lower_node(target)  # for its side effects
        self._emit_write(target, value_index)
        return value_index

    def _lower_update_expression(self, node: Node) -> Task[int]:
        old_value_index: int = yield self._lower_field(node, "argument")
        new_value_index = self._emit_instruction("operator", "+", old_value_index)
        self._emit_write(node.child_by_field_name("argument"), new_value_index)
        is_postfix = node.children[0].is_named
        return old_value_index if is_postfix else new_value_index

    def _lower_pointer_expression(self, node: Node) -> Task[int]:
        if node.children[0].type == "&":
            return self._lower_address_of(node.children[-1])
        return self._lower_unary_expression(node)

    def _lower_unary_expression(self, node: Node) -> Task[int]:
        operand = yield self._lower_field(node, "argument")
        return self._emit_instruction("operator", node.children[0].type, operand)

    def _lower_member_access(self, node: Node) -> Task[int]:
        operand = yield self._lower_field(node, "argument")
        return self._emit_instruction("operator", ".", operand)

    def _lower_binary_expression(self, node: Node) -> Task[int]:
        left = node.children[0]
        operator = node.children[1].type
        right = node.children[-1]
        if operator == "&" and self._is_cast(left):
            return (yield from self._lower_address_of(right))
        left_index = yield self.lower_node(left)
        if operator in ("&&", "||"):
            return (yield from self._lower_short_circuit(operator, left_index, right))
        right_index = yield self.lower_node(right)
        return self._emit_instruction("operator", operator, left_index, right_index)

    def _lower_short_circuit(self, operator: str, left_index: int, right: Node) -> Task[int]:
        result_variable = self._create_unique_name()
        end_label = self._create_unique_name()
        is_conjunction = operator == "&&"
        short_circuit_result = self._emit_instruction("number", "0" if is_conjunction else "1")
        self._emit_instruction("assign", result_variable, short_circuit_result)
        self._emit_instruction("unless" if is_conjunction else "if", end_label, left_index)
        right_index = yield self.lower_node(right)
        negation = self._emit_instruction("operator", "!", right_index)
        truth_value = self._emit_instruction("operator", "!", negation)
        self._emit_instruction("assign", result_variable, truth_value)
        self._emit_instruction("label", end_label)
        return self._emit_instruction("read", result_variable)

    def _lower_conditional_expression(self, node: Node) -> Task[int]:
        result_variable = self._create_unique_name()
        else_label = self._create_unique_name()
        end_label = self._create_unique_name()
        condition_index = yield self._lower_field(node, "condition")
        self._emit_instruction("unless", else_label, condition_index)
        consequence_index = condition_index  # as in GNU C's `a ?: b`
        if consequence := node.child_by_field_name("consequence"):
            consequence_index = yield self.lower_node(consequence)
        self._emit_instruction("assign", result_variable, consequence_index)
        self._emit_instruction("jump", end_label)
        self._emit_instruction("label", else_label)
        alternative_index = yield self._lower_field(node, "alternative")
        self._emit_instruction("assign", result_variable, alternative_index)
        self._emit_instruction("label", end_label)
        return self._emit_instruction("read", result_variable)

    def _lower_call(self, node: Node) -> Task[int]:
        callee = node.children[0]
        argument_list = node.children[-1]
        argument_indexes = yield from self._lower_children(argument_list)
        if self._is_cast(callee):
            return argument_indexes[-1] if argument_indexes else NO_VALUE_INDEX
        while callee.type == "parenthesized_expression" and callee.named_child_count == 1:
            callee = callee.named_children[0]
        if callee.type != "identifier" or _get_text(callee) in self._scope:
            pointer_index = yield self.lower_node(callee)
            return self._emit_instruction("operator", "()", pointer_index, *argument_indexes)
        name = _get_text(callee)
        variables = tuple(map(self._find_base_variable, argument_list.named_children))
        if name.endswith("va_start") and variables and "..." in self._scope:
            variadic_arguments = self._emit_instruction("read", self._scope["..."])
            return self._emit_instruction("assign", variables[0], variadic_arguments)
        return self._emit_instruction("call", name, *argument_indexes, offset=node.start_byte, variables=variables)

    def _lower_if_statement(self, node: Node) -> Task[int]:
        else_label = self._create_unique_name()
        end_label = self._create_unique_name()
        condition_index = yield self._lower_field(node, "condition")
        self._emit_instruction("unless", else_label, condition_index)
        yield self._lower_field(node, "consequence")
        self._emit_instruction("jump", end_label)
        self._emit_instruction("label", else_label)
        yield self._lower_field(node, "alternative")
        self._emit_instruction("label", end_label)
        return NO_VALUE_INDEX

    def _lower_loop(self, node: Node) -> Task[int]:
        header_label = self._create_unique_name()
        continue_label = self._create_unique_name()
        end_label = self._create_unique_name()
        outer_scope = self._scope
        self._scope = dict(outer_scope)
        condition = node.child_by_field_name("condition")
        yield self._lower_field(node, "initializer")
        self._emit_instruction("label", header_label)
        if condition and node.type != "do_statement":
            condition_index = yield self.lower_node(condition)
            self._emit_instruction("unless", end_label, condition_index)
        self._break_labels.append(end_label)
        self._continue_labels.append(continue_label)
        yield self._lower_field(node, "body")
        self._break_labels.pop()
        self._continue_labels.pop()
        self._emit_instruction("label", continue_label)
        yield self._lower_field(node, "update")
        if node.type == "do_statement":
            condition_index = yield self.lower_node(condition)
            self._emit_instruction("unless", end_label, condition_index)
        self._emit_instruction("jump", header_label)
        self._emit_instruction("label", end_label)
        self._scope = outer_scope
        return NO_VALUE_INDEX

    def _lower_switch_statement(self, node: Node) -> Task[int]:
        end_label = self._create_unique_name()
        yield self._lower_field(node, "condition")
        body = node.child_by_field_name("body")
        statements = body.named_children if body else []
        cases = [statement for statement in statements if statement.type == "case_statement"]
        case_labels = [self._create_unique_name() for _ in cases]
        for label in case_labels:
            self._emit_instruction("if", label, NO_VALUE_INDEX)  # any case may be taken
        has_default = any(case.children[0].type == "default" for case in cases)
        self._emit_instruction("jump", case_labels[0] if has_default else end_label)
        self._pending_case_labels.append(case_labels[::-1])
        self._break_labels.append(end_label)
        yield self.lower_node(body)
        self._pending_case_labels.pop()
        self._break_labels.pop()
        self._emit_instruction("label", end_label)
        return NO_VALUE_INDEX

    def _lower_case_statement(self, node: Node) -> Task[int]:
        if self._pending_case_labels and self._pending_case_labels[-1]:
            self._emit_instruction("label", self._pending_case_labels[-1].pop())
        else:
            self.unsupported_reason = "a case label inside another statement"
        yield from self._lower_children(node)
        return NO_VALUE_INDEX

    def _lower_labeled_statement(self, node: Node) -> Task[int]:
        self._emit_instruction("label", _get_text(node.children[0]))
        return (yield from self.lower_node(node.children[-1]))

    def _lower_return_statement(self, node: Node) -> Task[int]:
        value_index = yield self.lower_node(_get_first_named_child(node))
        return self._emit_instruction("return", "", value_index)

    # By tree-sitter node type.
    _LOWERING_METHODS: ClassVar[dict[str, Callable[[_InstructionBuilder, Node], Task[int]]]] = {
        "assignment_expression": _lower_assignment,
        "binary_expression": _lower_binary_expression,
        "call_expression": _lower_call,
        "case_statement": _lower_case_statement,
        "compound_statement": _lower_block,
        "conditional_expression": _lower_conditional_expression,
        "declaration": _lower_declaration,
        "do_statement": _lower_loop,
        "field_expression": _lower_member_access,
        "for_statement": _lower_loop,
        "function_definition": _lower_function_definition,
        "if_statement": _lower_if_statement,
        "labeled_statement": _lower_labeled_statement,
        "pointer_expression": _lower_pointer_expression,
        "return_statement": _lower_return_statement,
        "switch_statement": _lower_switch_statement,
        "unary_expression": _lower_unary_expression,
        "update_expression": _lower_update_expression,
        "while_statement": _lower_loop,
    }
