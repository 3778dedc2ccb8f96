"""Infer the format of a runtime's FORGET log line from the two control deletions, and parse other lines with it.

Inference has three steps:
1. In each control's line, the node's field values are replaced by markers, and the line is split into tokens.
2. The two token lists are aligned into a template. Shared tokens stay literal, and the rest become wildcards.
3. The template is compiled into patterns, with a named group for each marker.

Invariant: a format, inferred or declared, is used only if it recovers the id of every control deletion.
"""

import re
from difflib import SequenceMatcher

from msgspec import Struct

from verify.datamodel.runtime_conformance import PositiveControl
from verify.runtime.nodes import Node

# Private-use characters, so that each marker is one token that no control line contains.
_MARKER_BY_FIELD = {"id": "\ue000", "label": "\ue001", "node_type": "\ue002", "content": "\ue003"}
_FIELD_BY_MARKER = {marker: field for field, marker in _MARKER_BY_FIELD.items()}
_ID_MARKER = _MARKER_BY_FIELD["id"]
_CONTENT_MARKER = _MARKER_BY_FIELD["content"]
_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9_]+|.")
_ID_KEY_PATTERN = re.compile(r"id\W*$", re.IGNORECASE)
_WILDCARD = ".*?"
_WORD_WILDCARD = r"\S+?"
# Adjacent wildcards in a NUL-joined template, optionally separated by the punctuation of a time or a number.
_WILDCARD_RUN_PATTERN = re.compile(r"\.\*\?(?:\0(?:[-.:+]\0)?\.\*\?)+")
_MAX_LINE_LENGTH = 2000  # bounds the backtracking of the wildcards
_MAX_PREFIX_LENGTH = _MAX_LINE_LENGTH // 4  # how much of a longer line is kept before "FORGET"
_MIN_PREVIEW_LENGTH = 5  # a shorter prefix of a field's value could match by chance


class LoggedDeletion(Struct, frozen=True):
    id: str
    label: str | None
    node_type: str | None
    is_plausible: bool  # it resembles the control lines enough to count even if no other witness knows the id


class ForgetLogFormat(Struct, frozen=True):
    patterns: tuple[re.Pattern[str], ...]  # from the strictest to the loosest
    logs_unknown_ids: bool = False  # it also logs an id that no node has, so a line alone proves no deletion
    sample_ids: tuple[str, ...] = ()  # the controls' ids, as examples of the ids that this runtime generates

    def parse_line(self, line: str) -> list[LoggedDeletion]:
        """Return the deletions that the strictest matching pattern finds in `line`."""
        if len(line) > _MAX_LINE_LENGTH:
            start = max(line.find("FORGET") - _MAX_PREFIX_LENGTH, 0)
            line = line[start : start + _MAX_LINE_LENGTH]
        for pattern in self.patterns:
            if matches := list(pattern.finditer(line)):
                return [self._parse_match(match) for match in matches]
        return []

    @staticmethod
    def has_node_id(text: str, node_id: str) -> bool:
        """Return whether `text` contains `node_id` as a whole word.

        That confirms a deletion that another witness saw, even if the rest of the line matches no pattern.
        """
        return node_id in text and bool(re.search(_build_word_pattern(node_id), text))

    def _parse_match(self, match: re.Match[str]) -> LoggedDeletion:
        fields = match.groupdict()
        node_id = match["id" if "id" in fields else 1] or ""
        is_plausible = (
            not self.logs_unknown_ids
            and match.start() == 0
            and any(_is_similar_id(node_id, sample_id) for sample_id in self.sample_ids)
        )
        return LoggedDeletion(node_id, fields.get("label"), fields.get("node_type"), is_plausible)


def infer_log_format(control: PositiveControl, declared_pattern: str | None) -> ForgetLogFormat | None:
    """Return the log's format, or None if no format recovers the ids of both control deletions."""
    lines = [_find_log_line(node, control) for node in control.nodes]
    if not lines or not all(lines):
        return None
    if declared_pattern and re.compile(declared_pattern).groups:
        patterns: tuple[re.Pattern[str], ...] = (re.compile(declared_pattern),)
    else:
        patterns = _infer_patterns(lines, control.nodes)
    parsed_ids = _parse_control_ids(ForgetLogFormat(patterns), control)
    control_ids = tuple(node["id"] for node in control.nodes)
    if not parsed_ids.issuperset(control_ids):
        return None
    return ForgetLogFormat(patterns, control.unknown_id in parsed_ids, control_ids)


def _parse_control_ids(log_format: ForgetLogFormat, control: PositiveControl) -> set[str]:
    return {deletion.id for _, line in control.log_lines for deletion in log_format.parse_line(line)}


def _is_similar_id(node_id: str, sample_id: str) -> bool:
    """Return whether one generator could have produced both ids, so that `FORGET total=2` is not read as a node."""
    if sample_id.isdecimal():
        return node_id.isdecimal()
    if 2 * len(node_id) <= len(sample_id):
        return False
    return all(character.isalnum() or character in sample_id for character in node_id)


def _build_word_pattern(word: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])"


def _find_log_line(node: Node, control: PositiveControl) -> str:
    id_pattern = _build_word_pattern(node["id"])
    return next((line for _, line in control.log_lines if re.search(id_pattern, line)), "")


def _infer_patterns(lines: list[str], nodes: tuple[Node, ...]) -> tuple[re.Pattern[str], ...]:
    """Return the patterns for the control `lines`, strictest first, or none if their template has no id."""
    template = _build_template(*map(_tokenize_line, lines, nodes, strict=True))
    if _ID_MARKER not in template:
        return ()
    template_through_id = template[: template.index(_ID_MARKER) + 2]  # with the token that delimits the id
    return (
        _compile_template(template, "$", _WORD_WILDCARD),
        _compile_template(template, "$", _WILDCARD),
        _compile_template(template_through_id, "", _WILDCARD),
    )


def _tokenize_line(line: str, node: Node) -> list[str]:
    """Return the tokens of `line`, with a marker in place of each field of `node`."""
    for field in ("content", "label", "node_type"):
        line = _mark_field(line, field, node[field])
    return _TOKEN_PATTERN.findall(_mark_id(line, node["id"]))


def _mark_field(line: str, field: str, value: str) -> str:
    for length in range(len(value), _MIN_PREVIEW_LENGTH - 1, -1):
        if value[:length] in line:
            # A truncated value is of no use. It gets the content marker, which becomes a wildcard.
            marker = _MARKER_BY_FIELD[field] if length == len(value) else _CONTENT_MARKER
            return line.replace(value[:length], marker)
    return line


def _mark_id(line: str, node_id: str) -> str:
    matches = list(re.finditer(_build_word_pattern(node_id), line))
    if not matches:
        return line
    # A short id, such as 3, may also be a count or a time. The occurrence that follows "id" is then the id.
    id_match = next((match for match in matches if _ID_KEY_PATTERN.search(line[: match.start()])), matches[-1])
    return line[: id_match.start()] + _ID_MARKER + line[id_match.end() :]


def _build_template(first_tokens: list[str], second_tokens: list[str]) -> list[str]:
    """Return the tokens that both lines share, with wildcards for the rest and for values that agree by chance."""
    template: list[str] = []
    for operation, start, end, _, _ in SequenceMatcher(None, first_tokens, second_tokens, autojunk=False).get_opcodes():
        if operation != "equal":
            template.append(_WILDCARD)
            continue
        for index in range(start, end):
            token = first_tokens[index]
            is_repeated_marker = token in _FIELD_BY_MARKER and token in template
            template.append(_WILDCARD if is_repeated_marker or _is_variable_token(first_tokens, index) else token)
    # 12:00:01 or 0.75 is one value, whose punctuation may differ in another line.
    return _WILDCARD_RUN_PATTERN.sub(_WILDCARD, "\0".join(template)).split("\0")


def _is_variable_token(tokens: list[str], index: int) -> bool:
    token = tokens[index]
    is_assigned_value = index > 0 and tokens[index - 1] == "=" and token[0].isalnum() and token != "FORGET"
    return is_assigned_value or token == _CONTENT_MARKER or any(map(str.isdigit, token))


def _compile_template(template: list[str], end_anchor: str, id_pattern: str) -> re.Pattern[str]:
    pattern = ""
    for token in template:
        if token == _ID_MARKER:
            pattern += f"(?P<id>{id_pattern})"
        elif token in _FIELD_BY_MARKER:
            pattern += f"(?P<{_FIELD_BY_MARKER[token]}>{_WILDCARD})"
        elif token == _WILDCARD:
            pattern += token
        else:
            pattern += re.escape(token)
    # Without an anchor, a lazy group at the end would match as little as it can.
    return re.compile(pattern + ("$" if template[-1] in _FIELD_BY_MARKER else end_anchor))
