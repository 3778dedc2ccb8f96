from itertools import chain

import pytest

from support.minimal_soul import RUNTIME_HEADER, RUNTIME_SOURCE


def find_missing_builtins(soul):
    findings_by_code = soul.pin_runtime().get_preflight_findings()
    assert findings_by_code.keys() == {"builtin.missing"}
    return {finding.names[0]: finding for finding in findings_by_code["builtin.missing"]}


def test_preflight_reports_every_missing_builtin_with_callers_and_nearest_name(minimal_soul):
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER + "el_val_t declared_only(void);\n").write_contract(
        builtins=["listed_only"]
    )
    minimal_soul.write_soul(
        'void a(void) { shows(1); }\nint main(void) { shows(2); declared_only(); show((long)"no(1)"); }'
    )
    findings_by_name = find_missing_builtins(minimal_soul)
    assert {name: finding.functions for name, finding in findings_by_name.items()} == {
        "shows": ("a", "main"),
        "declared_only": ("main",),
        "listed_only": (),
    }
    assert "nearest name is show" in findings_by_name["shows"].message
    assert [(location.file, location.line) for location in findings_by_name["shows"].locations] == [
        ("dist/soul.c", 2),
        ("dist/soul.c", 3),
    ]


def test_preflight_reports_builtin_that_runtime_defines_as_static(minimal_soul):
    minimal_soul.write_file(
        "rt/el_runtime.c", RUNTIME_SOURCE + "static int private_helper(void) { return 1; }"
    ).write_soul("int main(void) { private_helper(); }")
    assert "keeps static private_helper" in find_missing_builtins(minimal_soul)["private_helper"].message


def test_preflight_reports_missing_builtin_that_libc_also_defines(minimal_soul):
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER + "el_val_t nice(el_val_t n);\n").write_soul(
        "int main(void) { nice(1); }"
    )
    assert find_missing_builtins(minimal_soul).keys() == {"nice"}


def test_preflight_reports_missing_builtin_used_only_as_pointer(minimal_soul):
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER + "el_val_t undefined_builtin(void);\n").write_soul(
        "int main(void) { show((long)undefined_builtin); }"
    )
    findings_by_code = minimal_soul.pin_runtime().get_preflight_findings()
    assert [finding.names[0] for finding in chain.from_iterable(findings_by_code.values())] == ["undefined_builtin"]


def test_preflight_reports_builtin_excluded_by_preprocessor_condition(minimal_soul):
    minimal_soul.write_file("rt/el_runtime.c", RUNTIME_SOURCE + "#ifdef FULL\nint extra(void) { return 1; }\n#endif\n")
    assert find_missing_builtins(minimal_soul.write_contract(builtins=["extra"])).keys() == {"extra"}


@pytest.mark.parametrize(
    ("soul_source", "expected_message"),
    [
        ("int main(void) { show(1, 2); }", "passes 2, the runtime takes 1"),
        ("long two(long); int main(void) { two(1); }", "passes 1, the runtime takes 2"),
        ("long two(); int main(void) { two(1); }", "passes 1, the runtime takes 2"),
        ("long two(double, long); int main(void) { two(1, 2); }", "passes (double, int64_t)"),
    ],
)
def test_preflight_reports_builtin_called_with_wrong_arguments(minimal_soul, soul_source, expected_message):
    minimal_soul.write_file(
        "rt/el_runtime.c", RUNTIME_SOURCE + "long two(long a, long b) { return a + b; }"
    ).pin_runtime()
    (finding,) = minimal_soul.write_soul(soul_source).get_preflight_findings()["builtin.arguments"]
    assert expected_message in finding.message
    assert finding.functions == ("main",)


def test_builder_links_only_needed_runtime_files(minimal_soul, cache_directory):
    minimal_soul.write_file("rt/more/a.c", "long b(void); long a(void) { return b(); }")
    minimal_soul.write_file("rt/b.c", "long b(void) { return 7; }")
    minimal_soul.write_file("rt/selftest.c", "int main(void) { return 1; }").write_file(
        "rt/windows.c", "#include <windows.h>"
    )
    minimal_soul.write_soul("long a(void); int getpid(void); int main(void) { show(a() + !getpid()); }")
    assert minimal_soul.build_and_run(cache_directory) == "7\n"
