"""Compare the outline of a file with the compiler's output for the same file."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verify.csource.outline import Outline, parse_signature

# In each snippet, `@` is replaced by a unique name. A definition has that name on its first line.
FUNCTIONS = [
    "int @(void) { return 0; }",
    "static __attribute__((used)) long *@(long *p)\n{\n  return p;\n}",
    'const char *@(void) { return "} \\" { ;"; }',
    "int @(int c) { return c == '}' || c == '\\'' || c == '\"'; }",
    "int @(int x) { {{{{{{{{{ x++; }}}}}}}}} return ({ int y = x; y; }); }",
    "__attribute__((noinline)) int @(int (*f)(int), ...) { return f(1); }",
    "struct pair @(void) { /* } */ return (struct pair){1, 2}; } // {",
    "int @(void) { return TWICE(\n1\n); };",
    "size_t @(void) { assert(stdin); return errno; }",
]
OBJECTS = [
    "int @;",
    'static __attribute__((used)) const char *@ = "a;b{";',
    "int @[] = {1, 2};",
    "struct pair @ = {1, (2)};",
]
NON_DEFINITIONS = [
    "int @(int);",
    "extern int @;",
    "typedef int @(void);",
    "struct @ { int a; };",
    "enum { @ = 1 };",
    "#if 0\nint @(void) { return 0; }\n#endif",
    "/* int @(void) {\n} */",
    "#pragma GCC diagnostic push",
    "\n" * 12,
]
PRELUDE = """#include <assert.h>
#include <errno.h>
#include <stdio.h>
#define TWICE(x) ((x) + (x))
struct pair { int a, b; };
"""


def run_compiler(directory, *arguments):
    command = ["cc", "-w", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=60).stdout


def read_defined_symbols(object_file):
    """Map each snippet's symbol in `object_file` to whether it is a function, and whether it is static."""
    process = subprocess.run(["nm", "--defined-only", object_file], check=True, capture_output=True, timeout=60)
    rows = [line.split() for line in process.stdout.decode().splitlines()]
    return {name: (kind in "Tt", kind.islower()) for _, kind, name in rows if name.startswith("name")}


@settings(derandomize=True, database=None, max_examples=15, deadline=None)
@given(
    snippets=st.permutations(FUNCTIONS + OBJECTS + NON_DEFINITIONS),
    newline=st.sampled_from(["\n", "\r\n"]),
    file=st.sampled_from(["soul.c", "my âme.c"]),
)
def test_outline_matches_compiler_names_linkage_and_lines(tmp_path_factory, snippets, newline, file):
    directory = tmp_path_factory.mktemp("outline")
    named_snippets = [snippet.replace("@", f"name{index}_") for index, snippet in enumerate(snippets)]
    source = PRELUDE + "\n".join(named_snippets) + "\n"
    (directory / file).write_bytes(source.replace("\n", newline).encode())
    outline = Outline(run_compiler(directory, "-E", file))
    run_compiler(directory, "-c", "-O0", "-fno-common", file, "-o", "o")
    symbols = read_defined_symbols(directory / "o")

    definitions = [item for item in outline.items if item.kind in ("function", "object")]
    assert {item.name: (item.kind == "function", outline.is_static(item)) for item in definitions} == symbols
    for item in definitions:
        location = outline.get_location(item.start_offset)
        assert location.file == file
        assert item.name in source.split("\n")[location.line - 1]


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"{}();=\"'\\#,* \n", "int", "f", "typedef", '\n# 3 "a.c"\n']), max_size=30))
def test_outline_yields_ordered_items_for_arbitrary_text(tokens):
    outline = Outline("".join(tokens).encode())
    previous_end = 0
    for item in outline.items:
        assert previous_end <= item.start_offset <= item.body_offset <= item.end_offset
        previous_end = item.end_offset


@pytest.mark.parametrize(
    ("declaration", "return_type", "abi_types", "is_variadic"),
    [
        ("void f(void);", "void", (), False),
        ("void *f();", "int64_t", (), True),
        ("int f() { return 0; }", "int64_t", (), False),
        ("double f(float a, double *b, double c[], ...);", "double", ("float", "int64_t", "int64_t"), True),
        ("void f(double (*g)(int, int), double x) __attribute__((noreturn));", "void", ("int64_t", "double"), False),
    ],
)
def test_parse_signature_returns_abi_types(declaration, return_type, abi_types, is_variadic):
    outline = Outline(declaration.encode())
    signature = parse_signature(outline, outline.items[0])
    assert (signature.return_type, signature.parameter_abi_types, signature.is_variadic) == (
        return_type,
        abi_types,
        is_variadic,
    )
