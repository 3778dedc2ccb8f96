import pytest

from verify.csource.interface import (
    find_exported_functions,
    find_external_calls,
    find_function_uses,
    find_signature_mismatches,
)
from verify.csource.outline import Outline
from verify.datamodel.result import Location


def create_outline(source):
    return Outline(f'# 1 "a.c"\n{source}\n'.encode())


RUNTIME = create_outline("""
long two(long a, long b) { return a; }
long real(double x) { return 0; }
long many(long a, ...) { return a; }
long other_name(long a, long b) __attribute__((alias("two")));
long only_declared(void);
static long hidden(void);
long hidden(void) { return 0; }
""")


def test_find_exported_functions_returns_only_definitions_with_external_linkage():
    assert set(find_exported_functions([RUNTIME])) == {"two", "real", "many", "other_name"}


def test_find_function_uses_excludes_strings_pointers_and_soul_functions():
    soul = create_outline("""long engram_mine(void) { return missing (1); }
        long f(long (*callback)(long)) { if (1) print_text("quoted(1)"); return callback(engram_mine()); }
        long g(void) { return missing(2); }""")
    usages = find_function_uses(soul, find_external_calls(soul))
    assert set(usages) == {"missing", "print_text"}
    assert usages["missing"].callers == ("engram_mine", "g")
    assert usages["missing"].locations == (Location("a.c", 1), Location("a.c", 3))


@pytest.mark.parametrize(
    ("source", "expected_descriptions"),
    [
        ("long two(long, long); long f() { return two(1, 2) + many(1, 2, 3); }", []),
        ("long two(long); long f() { return two(1); }", ["the soul passes 1, the runtime takes 2 (a, b)"]),
        ("long two(); long f() { return two(1, 2, 3); }", ["the soul passes 3, the runtime takes 2 (a, b)"]),
        ("long f() { return many(); }", ["the soul passes 0, the runtime takes 1 (a)"]),
        ("long real(long); long f() { return real(1); }", ["the soul passes (int64_t), the runtime takes (double)"]),
        ("long two(long a) { return a; } long f() { return two(1); }", []),
    ],
)
def test_find_signature_mismatches_reports_wrong_argument_count_or_type(source, expected_descriptions):
    builtins = find_exported_functions([RUNTIME])
    mismatches = find_signature_mismatches(create_outline(source), builtins, trust_prototypes=True)
    assert [mismatch.description for mismatch in mismatches] == expected_descriptions
