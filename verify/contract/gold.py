"""Load a gold set: queries, each with its relevant nodes and the nodes that it must not return."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
lazy from difflib import get_close_matches

import msgspec
from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_text, wrap_file_errors
from verify.base.text import format_count, format_list
from verify.contract.model import Contract

MAX_GOLD_BYTES = 64 << 20
MAX_QUERY_COUNT = 100_000
_MAX_LISTED_ID_COUNT = 20  # in one error message
_FORBIDDEN_KEY_SYNONYMS = ("forbidden", "must_not", "must_not_return", "excluded")
_MIN_MISSPELLING_SIMILARITY = 0.75  # high enough that the user's own keys are not taken for misspellings
_NodeIds = tuple[str | int, ...] | str | int | None


class GoldQuery(Struct, frozen=True):
    id: str
    query: str
    relevant: tuple[str, ...]  # empty for a nonsense query, which must return nothing
    forbidden: tuple[str, ...] = ()


class _JsonRecord(Struct, frozen=True):
    id: str | int
    query: str
    relevant: _NodeIds = None
    forbidden: _NodeIds = None


def load_gold_set(contract: Contract) -> tuple[GoldQuery, ...]:
    """Return the gold set of `contract` in file order, or an empty tuple if it has none."""
    recall = contract.recall
    if not recall or not recall.gold:
        return ()
    file = contract.root / recall.gold
    if recall.topics:
        queries = tuple(_read_trec_queries(file, contract.root / recall.topics))
    else:
        queries = tuple(_read_json_lines(file))
    if error := next(_find_gold_set_errors(queries), None):
        raise InputError(f"{file}: {error}")
    return queries


def compute_gold_digest(queries: Sequence[GoldQuery]) -> str:
    """Return a digest of `queries` and their order, independent of the file's format."""
    records = [(query.id, query.query, sorted(query.relevant), sorted(query.forbidden)) for query in queries]
    return compute_sha256(msgspec.json.encode(records))


def require_known_ids(queries: Sequence[GoldQuery], stored_ids: Collection[str], file: Path) -> None:
    """Raise InputError if one of `queries` lists a node that is not in `stored_ids`."""
    unknown_ids = []
    for query in queries:
        for node_id in (*query.relevant, *query.forbidden):
            if node_id not in stored_ids:
                unknown_ids.append(f"{node_id} ({query.id})")
    if unknown_ids:
        raise InputError(
            f"{file}: the snapshot lacks {format_count(len(unknown_ids), 'node id')}: "
            f"{format_list(unknown_ids, _MAX_LISTED_ID_COUNT)}. "
            'Correct them, or set [recall] unknown_ids = "score" to count such answers as never in the store'
        )


def find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _find_gold_set_errors(queries: Sequence[GoldQuery]) -> Iterator[str]:
    if len(queries) > MAX_QUERY_COUNT:
        yield f"a gold set may have at most {MAX_QUERY_COUNT:,} queries, but this one has {len(queries):,}"
    if duplicate_ids := find_duplicates(query.id for query in queries):
        yield f"query ids are repeated: {format_list(duplicate_ids, _MAX_LISTED_ID_COUNT)}"
    for query in queries:
        if not (query.id.strip() and query.query.strip()):
            yield f"the query {query.id!r} has an empty id or text"
        if duplicate_ids := find_duplicates((*query.relevant, *query.forbidden)):
            yield f"the query {query.id} lists {format_list(duplicate_ids)} more than once"
    if not any(query.relevant for query in queries):
        yield "no query has a relevant id, so there is nothing to measure"


def _read_nonblank_lines(file: Path) -> Iterator[tuple[str, str]]:
    """Yield the location, formatted for error messages, and the text of each non-blank line."""
    with wrap_file_errors(file, "read"):
        if file.stat().st_size > MAX_GOLD_BYTES:
            raise InputError(f"{file}: a gold set may have at most {MAX_GOLD_BYTES >> 20} MiB")
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            yield f"{file}, line {line_number}", line


def _read_json_lines(file: Path) -> Iterator[GoldQuery]:
    for location, line in _read_nonblank_lines(file):
        try:
            fields = msgspec.json.decode(line)
            record = msgspec.convert(fields, _JsonRecord)
        except (msgspec.DecodeError, RecursionError) as error:
            hint = "" if line.lstrip()[0] in "{[" else "; for TREC qrels, also set [recall] topics"
            raise InputError(f"{location}: not an object with `id`, `query` and `relevant`: {error}{hint}") from error
        _validate_extra_keys(location, fields)
        yield GoldQuery(str(record.id), record.query, _normalize_ids(record.relevant), _normalize_ids(record.forbidden))


def _normalize_ids(node_ids: _NodeIds) -> tuple[str, ...]:
    if node_ids is None:
        return ()
    if isinstance(node_ids, tuple):
        return tuple(map(str, node_ids))
    return (str(node_ids),)


def _validate_extra_keys(location: str, keys: Collection[str]) -> None:
    """Allow the user's own keys in a record, unless one of them may be meant as `forbidden` or `relevant`."""
    extra_keys = sorted(set(keys) - set(_JsonRecord.__struct_fields__))
    # A misspelled `forbidden` would disable that check silently.
    for key in extra_keys:
        if get_close_matches(key.lower(), _FORBIDDEN_KEY_SYNONYMS, cutoff=_MIN_MISSPELLING_SIMILARITY):
            raise InputError(f"{location}: unknown key {json.dumps(key)}; did you mean `forbidden`?")
    # If the relevant ids are under another key, the query would be scored as a nonsense query.
    if extra_keys and "relevant" not in keys:
        raise InputError(
            f"{location}: it has {format_list(extra_keys)} but no `relevant`; for a nonsense query, give an empty list"
        )


def _read_trec_queries(qrels_file: Path, topics_file: Path) -> Iterator[GoldQuery]:
    relevant_ids = _read_qrels(qrels_file)
    topic_ids = set()
    for location, line in _read_nonblank_lines(topics_file):
        query_id, separator, query = line.partition("\t")
        if not separator:
            raise InputError(f"{location}: expected a query id, a tab and the query")
        topic_ids.add(query_id)
        yield GoldQuery(query_id, query, tuple(relevant_ids.get(query_id, ())))
    if missing_ids := [query_id for query_id in relevant_ids if query_id not in topic_ids]:
        raise InputError(
            f"{topics_file}: it has no text for {format_list(missing_ids, _MAX_LISTED_ID_COUNT)}, "
            f"which {qrels_file.name} lists"
        )


def _read_qrels(file: Path) -> dict[str, list[str]]:
    """Map each query id in `file` to the ids of its nodes with a positive relevance grade, which may be none."""
    relevant_ids: dict[str, list[str]] = {}
    for location, line in _read_nonblank_lines(file):
        try:
            query_id, _, node_id, grade = line.split()
            is_relevant = int(grade) > 0
        except ValueError as error:
            raise InputError(f"{location}: expected TREC qrels: a query id, 0, a node id and an integer") from error
        node_ids = relevant_ids.setdefault(query_id, [])
        if is_relevant:
            node_ids.append(node_id)
    return relevant_ids
