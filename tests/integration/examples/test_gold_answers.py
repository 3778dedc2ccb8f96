"""The gate names a gold query only if the content of one of its answers is lost."""

import pytest

from support.soul_repo import get_finding_codes
from support.soul_variants import STORE_C

GOLD_ANSWER_ID = "astronomy-jupiter"


@pytest.mark.parametrize(("field_name", "is_answer_lost"), [("content", True), ("tier", False)])
def test_gate_reports_changed_gold_answer_only_if_content_is_lost(repo, field_name, is_answer_lost):
    erase_field = f'node->json = copy_text(with_member(node->json, "{field_name}", "null"));'
    repo.replace_text(STORE_C, "activity.strengthened++;", f'if (!strcmp(node->id, "{GOLD_ANSWER_ID}")) {erase_field}')
    codes = get_finding_codes(repo.insert_at_boot(f'engram_strengthen(EL_STR("{GOLD_ANSWER_ID}"));').run_gate())
    assert "store.changed" in codes
    assert ("forget.gold_answers" in codes) == is_answer_lost
