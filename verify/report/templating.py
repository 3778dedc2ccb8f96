"""The Jinja environments for all HTML and Markdown reports. Every value that a template prints is escaped.

An `.html` template extends `page.html`, which provides the stylesheet, the list filter and the content security policy;
it may import the macros of `parts.html`. An `.md` template escapes values as prose by default, and has the filters
`code`, `code_cell` and `fenced`.
"""

import hashlib
import re
from base64 import b64encode
from functools import cache
from importlib.resources import files
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from verify.base.text import escape_for_terminal, format_count, format_duration, format_list
from verify.report import formatting

# A word with no special meaning to Markdown or to GitHub (mentions, references, emoji, autolinks, mathematics).
_PLAIN_WORD = re.compile(r"(?!\(?(?:GH-\d|www\.))\(?[^\W_]+(?:['-][^\W_]+|[,.]\d+)*%?\)?[.,;:?]?", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d+)([.)])(?= |$)")
_MIN_BLOCK_FENCE_LENGTH = 3  # backticks, as CommonMark requires


def render_template(name: str, **values: object) -> str:
    environment = get_html_environment() if name.endswith(".html") else get_markdown_environment()
    return environment.get_template(name).render(values)


def _create_environment(*, autoescape: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("verify.report"),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        format_count=format_count,
        format_list=format_list,
        format_duration=format_duration,
        format_number="{:,}".format,
    )
    environment.globals["formatting"] = formatting
    return environment


@cache
def get_html_environment() -> Environment:
    environment = _create_environment(autoescape=True)
    environment.finalize = lambda value: value if isinstance(value, Markup) else escape_for_terminal(str(value))
    environment.filters["escape_multiline"] = lambda text: escape(escape_for_terminal(text, multiline=True))
    stylesheet = _read_asset("page.css")
    script = _read_asset("page.js")
    policy = (
        f"default-src 'none'; style-src {_format_csp_hash(stylesheet)}; script-src {_format_csp_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(
        stylesheet=Markup(stylesheet), script=Markup(script), content_security_policy=Markup(policy)
    )
    return environment


def _read_asset(name: str) -> str:
    return (files("verify.report") / "templates" / name).read_text("utf-8")


def _format_csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@cache
def get_markdown_environment() -> Environment:
    environment = _create_environment(autoescape=False)
    environment.finalize = lambda value: value if isinstance(value, Markup) else _escape_prose(str(value))
    environment.filters.update(code=_format_inline_code, code_cell=_format_code_cell, fenced=_format_code_block)
    return environment


def _escape_prose(text: str) -> Markup:
    """Return `text` as one line that is also safe in a table.

    GitHub detects `@name` even after a backslash, so words with special characters become code spans.
    """
    words = _escape_line(text.replace("\n", " "), formatting.MAX_TEXT_LENGTH).split()
    segments = []
    for is_plain, adjacent_words in groupby(words, key=lambda word: bool(_PLAIN_WORD.fullmatch(word))):
        segment = " ".join(adjacent_words)
        segments.append(segment if is_plain else _format_code_span(segment))
    return Markup(_LIST_MARKER.sub(r"\1\\\2", " ".join(segments)))


def _format_inline_code(text: str) -> Markup:
    return _format_code_span(_escape_line(text, formatting.MAX_TEXT_LENGTH))


def _format_code_cell(text: str) -> Markup:
    return _format_code_span(_escape_line(text, formatting.MAX_CELL_LENGTH))


def _format_code_block(text: str) -> Markup:
    body = escape_for_terminal(text, multiline=True).rstrip()
    fence = _build_fence(body, min_length=_MIN_BLOCK_FENCE_LENGTH)
    return Markup(f"{fence}text\n{body}\n{fence}")


def _escape_line(text: str, max_length: int) -> str:
    # Renderers disagree on `\|` inside code in a table, so the pipe is escaped like a control character.
    return formatting.truncate_text(escape_for_terminal(text).replace("|", "\\x7c"), max_length)


def _format_code_span(text: str) -> Markup:
    if not text.strip():
        return Markup("")
    fence = _build_fence(text, min_length=1)
    padding = " " if "`" in text else ""
    return Markup(f"{fence}{padding}{text}{padding}{fence}")


def _build_fence(text: str, min_length: int) -> str:
    """Return at least `min_length` backticks, and more than any sequence of backticks in `text` has."""
    longest_sequence_length = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, longest_sequence_length + 1)
