import pytest

from support.evaluation import write_gold_set
from verify.base.errors import InputError
from verify.contract.gold import load_gold_set


def test_load_gold_set_accepts_scalar_null_and_missing_ids(repo):
    id_fields = [{"relevant": "node", "forbidden": 7}, {"relevant": None, "note": "nonsense"}, {}]
    write_gold_set(repo, [{"id": number, "query": "words"} | fields for number, fields in enumerate(id_fields)])
    loaded_ids = [(query.relevant, query.forbidden) for query in load_gold_set(repo.contract)]
    assert loaded_ids == [(("node",), ("7",)), ((), ()), ((), ())]


def test_load_gold_set_rejects_answers_under_unknown_key(repo):
    write_gold_set(repo, [{"id": "q", "query": "words", "expected": ["node"]}])
    with pytest.raises(InputError, match="expected but no `relevant`"):
        load_gold_set(repo.contract)
