import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verify.base.errors import InputError
from verify.contract.model import ForgetRule
from verify.csource.outline import Outline
from verify.onboard.draft import ContractDraft, RuleSuggestion
from verify.onboard.flags import extract_build_flags
from verify.onboard.initialise import InitOptions, initialize_contract
from verify.onboard.repository_scan import Repository
from verify.onboard.source_heuristics import extract_source_hints

SOUL_PROGRAM = '#include "el_runtime.h"\nint main(void) {}'


def create_repository(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Repository(root)


@pytest.mark.parametrize(
    ("files", "expected_source"),
    [
        ({"dist/soul.c": "", "dist/other.c": SOUL_PROGRAM, "old/soul.c": ""}, "dist/soul.c"),
        ({"build/my agent.c": SOUL_PROGRAM, "build/part.c": "", "rt/example.c": SOUL_PROGRAM}, "build/my agent.c"),
    ],
)
def test_find_soul_source_selects_the_soul(tmp_path, files, expected_source):
    assert create_repository(tmp_path, files).find_soul_source("rt") == expected_source


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({}, "no directory with el_runtime.c.*--runtime DIR"),
        ({"v1/el_runtime.c": "", "v2/el_runtime.c": ""}, "v1, v2.*--runtime DIR"),
        ({"rt/el_runtime.c": "", "a.c": SOUL_PROGRAM, "b.c": SOUL_PROGRAM}, "a.c, b.c.*--soul FILE"),
        ({"rt/el_runtime.c": "/* needs curl 7.88 */", "a.c": SOUL_PROGRAM}, "--runtime-version"),
    ],
)
def test_init_requires_option_for_missing_or_ambiguous_input(tmp_path, files, expected_message):
    files_before = create_repository(tmp_path, files).files
    with pytest.raises(InputError, match=expected_message):
        initialize_contract(tmp_path / "soul-contract.toml", InitOptions())
    assert Repository(tmp_path).files == files_before


@pytest.mark.parametrize(
    ("file", "text", "version"),
    [
        ("el-runtime-v1.2.0-20260501/el_runtime.h", "", "v1.2.0-20260501"),
        ("rt/el_runtime.h", '\ufeff#define EL_RUNTIME_VERSION "2.0.1"\r\n', "2.0.1"),
        ("rt/el_runtime.h", "/* el_runtime v1.4.0. */", "v1.4.0"),
        ("rt/VERSION", "3.1\n", "3.1"),
    ],
)
def test_detect_runtime_version_reads_directory_name_header_or_version_file(tmp_path, file, text, version):
    assert create_repository(tmp_path, {file: text}).detect_runtime_version(file.partition("/")[0]) == version


def test_find_snapshots_returns_only_valid_stores(tmp_path):
    store = '{"nodes": [{"id": "a", "content": "b"}]}'
    files = {"data/snapshot.json": store, "ui.snapshot.json": "{", "graph.json": store}
    assert create_repository(tmp_path, files).find_snapshots() == ["data/snapshot.json"]


@pytest.mark.parametrize(
    ("script", "cflags", "libs"),
    [
        ("cc -O3 -DA=1 \\\r\n dist/soul.c -lssl -lm\r\n", ("-O3", "-DA=1"), ("ssl", "m")),
        ('F="-DA"\ngcc -fsanitize=address -DTEST soul.c\ngcc $F soul.c', ("-DA", "-O2"), ()),
        ("# cc -DOLD soul.c\ncc -DOTHER tool.c", ("-O2",), ()),
    ],
)
def test_extract_build_flags_uses_release_command(tmp_path, script, cflags, libs):
    flags = extract_build_flags(create_repository(tmp_path, {"build.sh": script}), "dist/soul.c")
    assert (flags.cflags, flags.libs) == (cflags, libs)


def test_extract_source_hints_follows_env_wrappers():
    source = b"""
        long env_or(long name, long otherwise) { return env(name); }
        long flag(long name) { return env_or(name, 0); }
        int main(void) { env_or((long)("A_URL"), "http://a.test/x"); flag("B"); getenv("C"); puts("D"); }
    """
    assert extract_source_hints(Outline(source), []).env_variables == {"A_URL": "http://a.test/x", "B": "", "C": ""}


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(min_size=1))
def test_render_toml_escapes_any_text(text):
    suggestion = RuleSuggestion(ForgetRule(label=text, keep=1), text)
    draft = ContractDraft(
        source=text,
        runtime="r",
        version="1",
        cflags=(text,),
        env={text: text},
        warnings=(text,),
        rule_suggestions=(suggestion,),
    )
    lines = draft.render_toml().decode().split("\n")
    assert len(tomllib.loads("\n".join(lines))["forget"]) == 1
    uncommented_contract = tomllib.loads("\n".join(line.removeprefix("# ") for line in lines))
    assert (uncommented_contract["soul"]["source"], uncommented_contract["boot"]["env"]) == (text, {text: text})
    assert uncommented_contract["forget"][1] == {"label": text, "keep": 1}
