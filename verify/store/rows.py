"""Match the rows of two versions of a list, in any order."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from verify.runtime.nodes import Node
from verify.store.tolerances import is_vector

NO_MATCH = -1
_IDENTIFYING_KEY_PATTERN = re.compile(r"(\w+_)?id|name|key|to|target|0")
_MAX_CANDIDATE_COUNT = 200  # bounds the cost of a row whose identifying value many rows share


def match_rows(rows: Sequence[Any], candidate_rows: Sequence[Any]) -> list[int]:
    """Return, for each row, the index of the candidate with the same id or name, or NO_MATCH."""
    candidates = list(map(convert_row_to_record, candidate_rows))
    indexes_by_field = defaultdict[tuple[str, str], list[int]](list)
    for index, candidate in enumerate(candidates):
        for key, value in candidate.items():
            indexes_by_field[key, repr(value)].append(index)
    candidate_keys = {key for key, _ in indexes_by_field}
    matches = []
    for index, row in enumerate(rows):
        record = convert_row_to_record(row)
        if identifying_key := _find_identifying_key(record, candidate_keys):
            indexes = indexes_by_field.get((identifying_key, repr(record[identifying_key])), [])
            matches.append(_find_most_similar_index(record, candidates, indexes[:_MAX_CANDIDATE_COUNT]))
        elif len(rows) == len(candidate_rows) and not isinstance(row, str):
            matches.append(index)
        else:
            matches.append(NO_MATCH)
    return matches


def convert_row_to_record(row: Any) -> Node:
    """Return `row` as an object. A tuple is keyed by index, and a scalar or a vector has the empty key."""
    if isinstance(row, list) and row and not is_numeric_list(row):
        return {str(index): item for index, item in enumerate(row)}
    return row if isinstance(row, dict) and row else {"": row}


def is_numeric_list(values: list[Any]) -> bool:
    """Return `is_vector(values)`, without a pass over a list that starts with another type."""
    return type(values[0]) in (int, float) and is_vector(values)


def _find_identifying_key(record: Node, candidate_keys: Collection[str]) -> str | None:
    keys = [key for key in record if key in candidate_keys and not isinstance(record[key], float | list | dict)]
    return next(filter(_IDENTIFYING_KEY_PATTERN.fullmatch, keys), keys[0] if keys else None)


def _find_most_similar_index(record: Node, candidates: list[Node], indexes: list[int]) -> int:
    def count_shared_fields(index: int) -> int:
        return sum(map(candidates[index].items().__contains__, record.items()))

    return max(indexes, key=count_shared_fields, default=NO_MATCH)
