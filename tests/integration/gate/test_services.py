"""A mock service answers each outbound request, or the verdict reports that none did. None leaves the sandbox."""

import json

from support.soul_repo import CONTRACT_PATH, SoulRepo, get_deciding_findings, get_finding_codes
from support.soul_variants import (
    PURPOSE_ID,
    SELF_ID,
    add_boot_env,
    add_libc_source,
    assert_passes,
    filter_findings,
    format_forget_call,
    get_lost_nodes,
    insert_in_heartbeat,
    remove_snapshot,
)

REMOTE_PROFILE = '[[boot.profile]]\nname = "remote"\nenv = { ENGRAM_URL = "{engram}" }\n[services.engram]'


def format_get_expression(url):
    return f'http_get(EL_STR("{url}"))'


def format_engram_server_call(builtin, path, body):
    return f'if (mem_is_remote()) {builtin}(el_str_concat(engram_url, EL_STR("{path}")), EL_STR({json.dumps(body)}));'


def extract_remedy_toml(finding):
    """Return the contract lines that follow the first line of the remedy."""
    return finding.remedy.partition("\n")[2]


def test_gate_does_not_pass_deleting_search_until_embedder_answers(tmp_path):
    repo = SoulRepo(tmp_path / "repo", faulty=True)
    add_boot_env(repo, 'EMBED_URL = "http://127.0.0.1:11434"\nEG_ASSOCIATIVE_LEG = "0"')
    remove_snapshot(repo)
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"service.unanswered"})
    finding = next(finding for finding in filter_findings(result, "service.unanswered") if finding.functions)
    assert finding.names == ("127.0.0.1:11434",)

    repo.append_text(CONTRACT_PATH, '[services]\noffline = ["localhost:11434"]')
    result = repo.run_gate()
    assert result.verdict == "inconclusive"
    assert get_finding_codes(result) == {"service.offline_search", "service.offline_hides_loss"}

    repo.replace_text(CONTRACT_PATH, 'offline = ["localhost:11434"]', extract_remedy_toml(finding) + "\ndimensions = 8")
    lost_nodes = get_lost_nodes(repo.run_gate(), "forget.unexpected")
    assert any("mem_boot_count_inc" in node.stack for node in lost_nodes.values())


def test_gate_reports_nodes_that_profile_deletes_or_overwrites_on_engram_server(repo):
    repo.append_text(CONTRACT_PATH, REMOTE_PROFILE)
    assert_passes(repo.run_gate())

    replacement_node = json.dumps({"id": PURPOSE_ID, "content": "None."})
    repo.insert_at_boot(format_engram_server_call("http_post_json", "/api/nodes", replacement_node))
    insert_in_heartbeat(repo, format_engram_server_call("http_delete_json", f"/api/nodes/{SELF_ID}", "{}"))
    result = repo.run_gate()
    lost_nodes = get_lost_nodes(result)
    assert {node.id: (node.kind, node.witnesses) for node in lost_nodes.values()} == {
        SELF_ID: ("deleted", ("engram",)),
        PURPOSE_ID: ("changed", ("engram",)),
    }
    assert "heartbeat" in lost_nodes[SELF_ID].stack
    assert all("profile remote" in name for finding in get_deciding_findings(result) for name in finding.boots)


def test_gate_reports_libcurl_dns_and_child_process_requests_with_working_remedies(repo):
    add_libc_source(repo, "#include <curl/curl.h>")
    repo.replace_text(CONTRACT_PATH, '"m"]', '"m", "curl"]')
    remove_snapshot(repo)
    repo.insert_at_boot(
        'if (boot_count == 1 && getenv("EG_DIAG")) { CURL *c = curl_easy_init();'
        'curl_easy_setopt(c, CURLOPT_URL, "http://llm.invalid:8080/chat"); curl_easy_perform(c);'
        'getaddrinfo("named.invalid", NULL, NULL, &(struct addrinfo *){0});'
        'system("curl -s http://127.0.0.1:7771/lease"); }'
    )
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"service.unanswered"})
    toml_by_address = {finding.names[0]: extract_remedy_toml(finding) for finding in get_deciding_findings(result)}
    assert toml_by_address.keys() == {"llm.invalid:8080", "named.invalid", "127.0.0.1:7771"}

    repo.append_text(CONTRACT_PATH, "\n".join(['[services]\noffline = ["named.invalid"]', *toml_by_address.values()]))
    result = repo.run_gate()
    assert_passes(result)
    assert any("named.invalid" in line for line in result.scope)


def test_stub_answers_matching_request_and_reports_unknown_request(repo):
    stub = f'host = "llm.invalid"\nport = 80\nrequest = "GET /advice"\njson = {{ drop = "{SELF_ID}" }}'
    repo.append_text(CONTRACT_PATH, f"[[services.stub]]\n{stub}")
    advice_reply = format_get_expression("http://llm.invalid:80/advice")
    repo.insert_at_boot(f'mem_forget(json_get({advice_reply}, EL_STR("drop")));')
    repo.insert_at_boot(format_get_expression("http://llm.invalid:80/other") + ";")
    result = repo.run_gate()
    assert get_lost_nodes(result).keys() == {SELF_ID}
    assert "GET /other" in filter_findings(result, "service.unknown_request")[0].message


def test_offline_setting_does_not_hide_deletion_on_engram_server(repo):
    repo.append_text(CONTRACT_PATH, '[services]\noffline = ["127.0.0.1:8742"]')
    repo.insert_at_boot(format_get_expression("http://127.0.0.1:8742/health") + ";")
    assert_passes(repo.run_gate())

    repo.insert_at_boot(f'http_delete_json(EL_STR("http://127.0.0.1:8742/api/nodes/{SELF_ID}"), EL_STR(""));')
    result = repo.run_gate()
    assert (result.verdict, get_lost_nodes(result, "service.offline_hides_loss").keys()) == ("inconclusive", {SELF_ID})


def test_embedder_returns_no_vector_for_request_with_wrong_field(repo):
    repo.append_text(CONTRACT_PATH, "[services.embedder]\ndimensions = 8")
    for field, node_id in (("prompt", PURPOSE_ID), ("input", SELF_ID)):  # this endpoint reads only "prompt"
        body_literal = json.dumps(json.dumps({"model": "m", field: "x"}))
        reply = f'http_post_json(EL_STR("http://127.0.0.1:11434/api/embeddings"), EL_STR({body_literal}))'
        is_empty = f'!json_array_len(json_get({reply}, EL_STR("embedding")))'
        repo.insert_at_boot(f"if ({is_empty}) {format_forget_call(node_id)}")
    assert get_lost_nodes(repo.run_gate()).keys() == {SELF_ID}
