"""The boot counter's rule applies between two files only with a contract."""

import pytest

from verify.contract.model import BOOT_COUNTER_RULE
from verify.recovery.rule_matching import find_allowed_change_indexes
from verify.store.compare import compare_stores
from verify.store.snapshot import Store


@pytest.mark.parametrize(("rules", "expected_indexes"), [((BOOT_COUNTER_RULE,), {0}), ((), set())])
def test_find_allowed_change_indexes_allows_a_replaced_counter_only_with_its_rule(rules, expected_indexes):
    before = Store([{"id": "old", "label": "soul:boot_count", "content": "soul:boot_count:1"}])
    after = Store([{"id": "new", "label": "soul:boot_count", "content": "soul:boot_count:2"}])
    assert find_allowed_change_indexes(compare_stores(before, after), before, after, rules, 0) == expected_indexes
