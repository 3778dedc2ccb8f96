"""Split builds compared with whole-file builds. MAX_UNIT_BYTES is 1 by default, so each unit has one function."""

import random
import subprocess

import pytest

from support.minimal_soul import run_executable
from verify.build import split
from verify.build.split import UnsplittableError, split_source
from verify.build.toolchain import ToolError
from verify.csource.outline import Outline

ALL_CONSTRUCTS_SOURCE = r"""
#include <string.h>
#define N 1
typedef struct pair { long a, b; } pair;
enum colour { RED = 3, BLUE };
long counted; long counted = 5;
const char *name = "same";
pair start = { 1, BLUE };
long *pointer = &counted;
long table[3] = { 1, 2, 3 };
__thread long mine = 8;
static inline long twice(long n) { return 2 * n; }
long early(void) { return N * 1000 + __LINE__ * 10 + __COUNTER__; }
#undef N
#define N 2
long late(void) { return N * 1000 + __LINE__ * 10 + __COUNTER__; }
long next(void) { static long calls; return ++calls + (*pointer)++; }
const char *text(void) { return "same"; }
const char *long_one(void) { return "a literal that is long enough to be aligned, } { ;"; }
const char *long_two(void) { return "a literal that is long enough to be aligned, } { ;"; }
long sum(pair p) { return ({ long n = twice(p.a); n + p.b + '}' + '\0'; }); }
long apply(long (*f)(void)) { return f() + (f == late); }
int main(void) {
  show(early()); show(late()); show(next()); show(next()); show(counted); show(sum(start)); show(apply(late));
  show(text() == name); show(long_one() == long_two()); show(sizeof table + table[2] + twice(mine));
  show(strlen(__func__) + strlen(__FILE__));
}"""
TWO_FUNCTIONS_SOURCE = "long one(void) { return 1; }\nlong two(void) { return 2; }\n"
MAIN_SOURCE = "\nint main(void) { show(one() + two()); }"


@pytest.fixture(autouse=True)
def one_function_per_unit(monkeypatch):
    monkeypatch.setattr(split, "MAX_UNIT_BYTES", 1)


def parse_outline(source):
    return Outline(subprocess.run(["cc", "-E", "-xc", "-"], input=source.encode(), capture_output=True).stdout)


def assert_split_matches_whole(soul, cache_directory):
    # The split build comes first: once the whole file is cached, it is used.
    soul.write_file("dist/soul.c", (soul.root / "dist/soul.c").read_text() + f'const char *id = "{soul.root}";')
    split_artifacts = soul.build_programs(cache_directory, "fast")
    assert split_artifacts.record.kind == "split", split_artifacts.record.reason
    assert run_executable(split_artifacts) == soul.build_and_run(cache_directory)


@pytest.mark.parametrize("optimization_flag", ["-O0", "-O2"])
def test_split_build_preserves_macros_globals_and_literals(minimal_soul, cache_directory, optimization_flag):
    assert_split_matches_whole(
        minimal_soul.write_soul(ALL_CONSTRUCTS_SOURCE).write_contract(cflags=[optimization_flag]), cache_directory
    )


def generate_random_soul(seed, function_count):
    rng = random.Random(seed)
    lines = ["#define K 0"]
    terms = ["a", "K", "__LINE__", "__COUNTER__"]
    for index in range(function_count):
        lines += rng.choice([[], ["", "/* } */"], ["#undef K", f"#define K {index}"]])
        declaration, term = rng.choice(
            [
                (f"unsigned g{index} = {index};", f"g{index}++"),
                (f"unsigned g{index}[2] = {{ {index}, 1 }};", f"g{index}[0]--"),
                (f"enum {{ E{index} = {index} }};", f"E{index}"),
                (f"typedef struct {{ char c[{index + 1}]; }} t{index};", f"sizeof(t{index})"),
                (f"static unsigned h{index}(unsigned a) {{ return a ^ {rng.choice(terms)}; }}", f"h{index}(a)"),
                (f'const char *s{index} = "{{{index % 2};";', f'(s{index} == "{{0;")'),
            ]
        )
        terms.append(term)
        statements = "".join(f" a = a * 31 + {term};\n" for term in rng.choices(terms, k=4))
        lines += [
            declaration,
            f"unsigned f{index}(unsigned a) {{ static unsigned seen;{statements} return a + seen++; }}",
        ]
        if index % 3 == 0:
            terms.append(f"f{index}(a)")
    calls = "".join(f" show(f{index}({index}));" for index in rng.choices(range(function_count), k=2 * function_count))
    return "\n".join([*lines, f"int main(void) {{{calls} }}"])


@pytest.mark.parametrize("seed", range(4))
def test_split_build_matches_whole_build_for_random_souls(minimal_soul, cache_directory, monkeypatch, seed):
    monkeypatch.setattr(split, "MAX_UNIT_BYTES", 800)
    assert_split_matches_whole(minimal_soul.write_soul(generate_random_soul(seed, 24)), cache_directory)


@pytest.mark.parametrize(
    ("unsplittable_source", "reason"),
    [
        ("static long n;", "the static n"),
        ("static long f(void) { static long n; return n++; }", "static state in f"),
        ("static long f(void) { return 1; } void *g(void) { return f; }", "a pointer to the static f"),
        ("#pragma pack(1)", "a pragma"),
        ('void f(void) { _Pragma("pack(1)") }', "a pragma"),
        ("__attribute__((constructor)) void f(void) {}", "the attribute constructor"),
        ("void f(void) __attribute__((__destructor__));", "the attribute destructor"),
        ("inline long f(void) { return 1; }", "an inline function"),
        ("long f(void) { return __builtin_LINE(); }", "__builtin_LINE"),
        ('void f(void) { __asm__ volatile("nop"); }', "__asm__"),
        ("long a = 1, b = 2;", "a declaration that cannot be shared"),
        ("long f(a) long a; { return a; }", "a declaration that cannot be shared"),
        (r'const char *f(void) { return "a\0b"; }', "a string with a NUL"),
    ],
)
def test_split_source_reports_unsplittable_construct_and_line(unsplittable_source, reason):
    with pytest.raises(UnsplittableError, match=f":3 has {reason}"):
        split_source(parse_outline(TWO_FUNCTIONS_SOURCE + unsplittable_source))


@pytest.mark.parametrize("state", ["static long n;", "static long next(void) { static long n; return n++; }"])
def test_split_source_rejects_static_state_in_system_header(state):
    with pytest.raises(UnsplittableError, match="static state"):
        split_source(
            Outline(f'# 1 "soul.c"\n# 1 "lib.h" 1 3\n{state}\n# 2 "soul.c" 2\n{TWO_FUNCTIONS_SOURCE}'.encode())
        )


def test_split_source_accepts_common_system_headers():
    header_names = (
        "assert ctype errno math pthread signal stdio stdlib string time unistd arpa/inet sys/socket sys/stat"
    )
    assert (
        len(
            split_source(
                parse_outline("".join(f"#include <{name}.h>\n" for name in header_names.split()) + TWO_FUNCTIONS_SOURCE)
            )
        )
        == 3
    )


def test_builder_compiles_unsplittable_file_whole_and_records_reason(minimal_soul, cache_directory):
    artifacts = minimal_soul.write_soul(
        TWO_FUNCTIONS_SOURCE + "__attribute__((constructor)) void f(void) { show(9); }" + MAIN_SOURCE
    ).build_programs(cache_directory, "fast")
    assert artifacts.record.kind == "whole"
    assert artifacts.record.reason == "not split: dist/soul.c:4 has the attribute constructor"
    assert artifacts.has_split_failed
    assert run_executable(artifacts) == "9\n3\n"


@pytest.mark.parametrize(
    "invalid_source",
    [
        "long three(void) { return nothing; }",
        "long one(void) { return 1; }",
        "double two(void);",
        "static long unused(void) { return nothing; }",
        "void a(void) { extern int x; } void b(void) { extern long x; }",
        "long a(void) { return later; } long later;",
    ],
)
def test_split_build_reports_compile_error_at_original_line(minimal_soul, cache_directory, invalid_source):
    with pytest.raises(ToolError, match=r"dist/soul\.c:4:\d+: error"):
        minimal_soul.write_soul(TWO_FUNCTIONS_SOURCE + invalid_source + MAIN_SOURCE).build_programs(
            cache_directory, "fast"
        )


def test_split_source_changes_few_units_after_edit(monkeypatch):
    monkeypatch.setattr(split, "MAX_UNIT_BYTES", 1000)
    source = "\n".join(f"long f{index}(long a) {{ return a + {index}; }}" for index in range(400))
    units = set(split_source(parse_outline(source)))

    def count_changed_units(edited_source):
        return len(set(split_source(parse_outline(edited_source))) - units)

    assert len(units) > 15
    assert count_changed_units("\n" * 30 + "/* moved */\n" + source) == 0
    assert count_changed_units(source.replace("a + 7;", "a - 7;")) == 1
    assert 1 <= count_changed_units("long added(void);\nlong added(void) { return 1; }\n" + source) <= 3
