"""Recursion on an explicit stack, because generated C nests far deeper than Python's recursion limit."""

from collections.abc import Generator
from typing import Any

# A task calls another task by yielding it, and is sent that task's result.
type Task[T] = Generator[Any, Any, T]


def run_trampoline[T](task: Task[T]) -> T:
    stack: list[Task[Any]] = [task]
    result: Any = None
    while stack:
        try:
            subtask = stack[-1].send(result)
        except StopIteration as stop:
            stack.pop()
            result = stop.value
        else:
            stack.append(subtask)
            result = None
    final_result: T = result
    return final_result
