from support.soul_repo import CONTRACT_PATH
from verify.onboard.initialise import InitOptions, initialize_contract


def test_init_stubs_unknown_engram_requests_unless_they_may_delete(repo):
    for path in ("/api/events/20260501", "/api/forget"):
        repo.insert_at_boot(f'http_post_json(EL_STR("http://127.0.0.1:8742{path}"), EL_STR("{{}}"));')
    (repo.root / CONTRACT_PATH).unlink()
    draft = initialize_contract(
        repo.root / CONTRACT_PATH, InitOptions(cflags=("-O0",), env={"EMBED_URL": "", "ENGRAM_URL": ""})
    ).draft
    services = repo.contract.services
    assert ([stub.request for stub in services.stub], services.offline) == (["POST /api/events/*"], ())
    assert any("POST /api/forget" in warning for warning in draft.warnings)
