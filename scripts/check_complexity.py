"""Fail if a function in the given Python files has a cyclomatic complexity above the limit, as radon measures it.

Radon's own command exits with status 0 on a file that it cannot parse, and omits nested functions by default.
"""

import argparse
import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from radon.visitors import ComplexityVisitor

MAX_COMPLEXITY = 20


def find_errors(file: Path) -> Iterator[str]:
    """Yield a message for each function in `file` above MAX_COMPLEXITY, or one if `file` cannot be parsed."""
    try:
        module = ast.parse(file.read_bytes(), file)
    except (OSError, SyntaxError) as error:
        yield f"{file}: cannot parse: {error}"
        return
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            complexity = ComplexityVisitor.from_ast(node).functions[0].complexity
            if complexity > MAX_COMPLEXITY:
                location = f"{file}:{node.lineno}"
                yield f"{location}: {node.name} has complexity {complexity}, expected at most {MAX_COMPLEXITY}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file, or a directory of *.py files")
    files: set[Path] = set()
    for path in parser.parse_args().paths:
        files.update(path.rglob("*.py") if path.is_dir() else [path])
    errors = [error for file in sorted(files) for error in find_errors(file)]
    if errors:
        print(*errors, sep="\n", file=sys.stderr)
        return 1
    print(f"complexity: no function in {len(files)} files is above {MAX_COMPLEXITY}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
