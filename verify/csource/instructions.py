"""The audit's intermediate representation: a flat list of instructions in which all control flow is jumps."""

from typing import Literal

from msgspec import Struct

type Opcode = Literal[
    "text", "number", "read", "address", "operator", "call",  # these produce a value
    "assign", "store", "label", "jump", "if", "unless", "return",
]  # fmt: skip

JUMP_OPCODES = ("jump", "if", "unless")
LOCAL_MARKER = "#"  # occurs in the name of each local variable, and in no global's name
NO_VALUE_INDEX = 0  # the first instruction of each body: an unknown value, for constructs that have none


class Instruction(Struct, frozen=True):
    opcode: Opcode
    name: str = ""  # the variable, label, callee, operator or literal
    input_indexes: tuple[int, ...] = ()  # the earlier instructions whose values are its operands
    offset: int = 0  # in the function's source
    argument_variables: tuple[str, ...] = ()  # for a call, the variable that each argument points into, or ""


class LoweredBody(Struct, frozen=True):
    parameters: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    escaped_variables: frozenset[str]  # variables whose address is taken
    loop_labels: frozenset[str]  # targets of backward jumps
    unsupported_reason: str | None  # why `instructions` may omit some of the function's behavior
