"""Configure the services that the soul calls: a mock service where the gate has one, and `offline` for the rest."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec.structs import replace

from verify.checks.properties.services import FailedAttempt, iter_searches, list_failed_attempts
from verify.contract.model import EmbedderTable, EngramTable
from verify.contract.values import LOOPBACK_HOST, Address, parse_address
from verify.datamodel.history import Boot
from verify.onboard.draft import ContractDraft
from verify.onboard.source_heuristics import SourceHints

_EMBEDDER_VARIABLE_PATTERN = re.compile(r"(EMBED|OLLAMA).*(URL|ENDPOINT|BASE)$")
_ENGRAM_VARIABLE_PATTERN = re.compile(r"(\w+_)?ENGRAM(_SERVER|_API|_BASE)?_(URL|ENDPOINT)")
_DESTRUCTIVE_REQUEST_PATTERN = re.compile(
    r"^(?!(GET|POST) /)|delet|forget|remov|prun|purg|clear|reset|wipe|drop|load|updat|merg", re.IGNORECASE
)
_ID_SEGMENT_PATTERN = re.compile(r"(?<=/)(?=[^/]*\d)[^/]{8,}")
_EMBEDDER_BASE_URL = "{embedder}"
_EMBEDDER_ENDPOINT_URL = "{embedder}/api/embeddings"


def configure_embedder(draft: ContractDraft, hints: SourceHints) -> ContractDraft:
    """Point the soul at the mock embedder. Without vectors a semantic search finds nothing, which hides deletions.

    A variable with a default URL is set in every boot. One without is optional, so it is set in a profile.
    """
    env = {}
    profile_env = {}
    for name, default_url in hints.env_variables.items():
        if not _EMBEDDER_VARIABLE_PATTERN.search(name) or name in draft.env:
            continue
        if default_url:
            env[name] = _EMBEDDER_BASE_URL + urlsplit(default_url).path.rstrip("/")
        else:
            profile_env[name] = _EMBEDDER_BASE_URL
    port = EmbedderTable().port if env or profile_env else draft.embedder_port
    return replace(draft, env=draft.env | env, embedder_profile_env=profile_env, embedder_port=port)


def configure_engram(draft: ContractDraft, hints: SourceHints) -> ContractDraft:
    """Add a profile with the mock engram server. The code that uses such a server runs in no other boot."""
    names = [name for name in hints.env_variables if _ENGRAM_VARIABLE_PATTERN.fullmatch(name) and name not in draft.env]
    if not names:
        return draft
    port = draft.engram_port or EngramTable().port
    return replace(draft, engram_profile_env=dict.fromkeys(names, "{engram}"), engram_port=port)


def configure_outbound_services(draft: ContractDraft, boots: Sequence[Boot]) -> ContractDraft:
    """Return `draft` with a service, a stub or an `offline` entry for each unanswered call in `boots`."""
    has_base_url = _EMBEDDER_BASE_URL in draft.embedder_profile_env.values()
    for boot in boots:
        search_spans = [(start.monotonic_ns, completion.monotonic_ns) for start, completion in iter_searches(boot)]
        for attempt in list_failed_attempts(boot):
            if has_base_url and attempt.request == "POST /" and _get_local_port(attempt) == draft.embedder_port:
                # The soul appends no path, so its variable is the URL of the endpoint.
                profile_env = dict.fromkeys(draft.embedder_profile_env, _EMBEDDER_ENDPOINT_URL)
                draft = replace(draft, embedder_profile_env=profile_env)
            else:
                is_during_search = any(start <= attempt.monotonic_ns <= end for start, end in search_spans)
                draft = _configure_address(draft, attempt, is_during_search)
    return draft


def _get_local_port(attempt: FailedAttempt) -> int | None:
    return attempt.address.port if attempt.address.host == LOOPBACK_HOST else None


def _configure_address(draft: ContractDraft, attempt: FailedAttempt, is_during_search: bool) -> ContractDraft:
    port = _get_local_port(attempt)
    if not port:
        return _add_offline_address(draft, attempt.address)
    if attempt.request:
        if port == draft.engram_port:
            return _add_engram_stub(draft, _ID_SEGMENT_PATTERN.sub("*", attempt.request))
    elif port in (draft.port, draft.embedder_port, draft.engram_port):
        return draft
    if port == EngramTable().port and not draft.engram_port:
        return replace(draft, engram_port=port)
    if not draft.embedder_port and (port == EmbedderTable().port or is_during_search):
        return replace(draft, embedder_port=port)
    return _add_offline_address(draft, attempt.address)


def _add_engram_stub(draft: ContractDraft, request: str) -> ContractDraft:
    """Add a stub for `request`, or a warning if it may delete: a stub would approve the deletion unobserved."""
    if not _DESTRUCTIVE_REQUEST_PATTERN.search(request):
        return replace(draft, stub_requests=tuple(sorted({*draft.stub_requests, request})))
    return draft.add_warning(
        f"The mock engram server does not implement {request}, which may change memories. `check` will not pass."
    )


def _add_offline_address(draft: ContractDraft, address: Address) -> ContractDraft:
    try:
        parse_address(str(address))
    except ValueError:  # a contract cannot express this address
        return draft
    return replace(draft, offline_addresses=tuple(sorted({*draft.offline_addresses, str(address)})))
