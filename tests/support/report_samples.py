"""Sample results: typical ones, very large ones, and one with hostile text in every string."""

import hashlib
import uuid
from functools import cache

from verify.base.text import format_count
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import (
    BootRecord,
    BuildRecord,
    Compared,
    Deletion,
    Finding,
    Inputs,
    Location,
    Loss,
    PreviousRelease,
    Result,
    SandboxRecord,
    SiteRecord,
    StoreRecord,
    build_check,
    build_skipped_check,
    compute_verdict,
)

PASS_SUMMARIES = {
    "pin": "2 files match the lock for v1.0.0-20260501",
    "builtins": "all 41 builtins that the soul calls are defined",
    "build": "2 units, both from the cache",
    "sandbox": "bubblewrap",
    "boot": "4 boots became ready and ended cleanly",
    "routes": "5 routes answered as the contract says",
    "forgets": "no deletion beyond the rules in 4 boots",
    "witnesses": "log, tap and store agree",
    "services": "no connection beyond the mock services",
    "scenarios": "2 scenarios held",
    "audit": "7 call sites delete what a search returned",
    "hazards": "no loss in 2 provoking boots",
    "deep": "no sanitizer report",
}
FULL_COVERAGE = Coverage.create_complete(
    "FORGET log", "every line, start to shutdown", 240, "release executable, second boot"
)
HOSTILE_TEXT = (
    "\x1b[2J\x1b]0;title\x07\x9b31m\x00\r\n::error::forged\n\nGATE PASS\n##[error]forged ##vso[task.complete] ]]> "
    "</script><script>alert(1)</script><img src=x onerror=alert(1)> \"'&amp; a|b \\| ``` `x` **bold** "
    "[link](https://example.com) www.example.com @octocat #1 :smile: "
    "$x$ {0} {{7*7}} [[ATTACHMENT|x]] \u202eevil\u2028\uffff é記憶 \\"
)
LABELS_AND_TYPES = (("self:identity", "Identity"), ("value:honesty", "Value"), ("note:garden", "Memory"))
REMEDY = 'Check each hit before forgetting it. If the deletion is intended, add:\n[[forget]]\nlabel = "note:*"\nmax = 1'


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()


def make_loss(number, **overrides):
    """Return a loss that depends only on `number`. Every seventh one is a canary."""
    label, node_type = LABELS_AND_TYPES[number % len(LABELS_AND_TYPES)]
    fields = {
        "id": str(uuid.UUID(hash_text(str(number))[:32])),
        "kind": "deleted",
        "label": f"{label}:{number}",
        "node_type": node_type,
        "witnesses": ("log", "tap", "memory"),
        "stack": ("mem_boot_count_inc", "soul_boot", "main"),
        "canary": number % 7 == 6,
    }
    return Loss(**fields | overrides)


def make_forget_finding(count, first_number=0, **overrides):
    fields = {
        "code": "forget.unexpected",
        "message": f"The second boot deleted {format_count(count, 'node')} that no rule allows.",
        "remedy": REMEDY,
        "boots": ("second",),
        "nodes": tuple(make_loss(number) for number in range(first_number, first_number + count)),
        "functions": ("mem_boot_count_inc",),
        "locations": (Location("dist/soul.c", 412),),
    }
    return Finding(**fields | overrides)


def make_hazard_finding(function="session_close", **overrides):
    fields = {
        "code": "audit.unguarded",
        "message": f"{function} deletes whatever engram_search_json returns.",
        "remedy": "Compare each hit's label with the key before forgetting it.",
        "hazard": True,
        "functions": (function,),
        "locations": (Location("dist/soul.c", 977),),
    }
    return Finding(**fields | overrides)


def make_inconclusive_finding():
    return Finding("witness.dead", "The control deletion is not in the log.", "Log it.", outcome="inconclusive")


def make_check(check_id, findings, strict):
    """Return the check with those of `findings` whose code prefix starts `check_id`."""
    own_findings = [finding for finding in findings if check_id.startswith(finding.code.partition(".")[0])]
    return build_check(check_id, PASS_SUMMARIES[check_id], [FULL_COVERAGE], own_findings, strict)


def make_result(*findings, skip=(), **overrides):
    """Return a result with every check of PASS_SUMMARIES. The checks whose ids are in `skip` are skipped."""
    strict = overrides.get("strict", False)
    checks = tuple(
        build_skipped_check(check_id, "not run") if check_id in skip else make_check(check_id, findings, strict)
        for check_id in PASS_SUMMARIES
    )
    counter_deletion = Deletion(make_loss(-1, label="soul:boot_count", canary=False), "one soul:boot_count")
    disallowed_deletions = tuple(Deletion(node, None) for finding in findings for node in finding.nodes)
    witnesses = ("log", "tap", "memory", "disk")
    fields = {
        "verdict": compute_verdict(overrides.get("checks", checks)),
        "tool_version": "0.1.0",
        "started": "2026-05-01T12:00:00Z",
        "seconds": 0.52,
        "inputs": Inputs(
            "soul-contract.toml",
            hash_text("contract"),
            "dist/soul.c",
            "v1.0.0-20260501",
            hash_text("source"),
            hash_text("lock"),
            runtime_files={"el_runtime.c": hash_text("c"), "el_runtime.h": hash_text("h")},
        ),
        "build": BuildRecord(
            "whole", "release", hash_text("soul"), "gcc 12", "ld", ("-O2",), ("libc.so.6",), "2.34", 2, 0
        ),
        "sandbox": SandboxRecord("bubblewrap"),
        "checks": checks,
        "scope": ("Watched 4 boots, each from start to shutdown.", "No snapshot of yours was booted."),
        "sites": (
            SiteRecord(
                "session_close",
                Location("dist/soul.c", 977),
                "engram_search_json",
                "session:",
                50,
                "engram_forget",
                False,
                True,
            ),
        ),
        "boots": (
            BootRecord("genesis", "observed", True, "SIGTERM", 0.08, 120, 0, 63, witnesses),
            BootRecord(
                "second",
                "observed",
                True,
                "SIGTERM",
                0.11,
                120.0,
                63 + len(disallowed_deletions),
                63,
                witnesses,
                (counter_deletion, *disallowed_deletions),
                ("census nodes=63",),
            ),
        ),
    }
    return Result(**fields | overrides)


def make_hostile_result(text=HOSTILE_TEXT):
    node = Loss(text, "changed", text, text, ("disk",), (text,), text, content=text)
    locations = (Location(text, 3, text),)
    shared_fields = {"boots": (text,), "functions": (text,), "names": (text,), "locations": locations, "output": text}
    findings = [
        Finding("forget.unexpected", text, text, nodes=(node,), **shared_fields),
        Finding("boot.crashed", text, text, **shared_fields),
        Finding("audit.unguarded", text, text, hazard=True, **shared_fields),
        Finding("audit.unguarded", text, text, hazard=True, accepted=text, **shared_fields),
    ]
    coverages = [Coverage.create_complete(text, text, 1, text), Coverage.create_unknown(text, text, text)]
    return make_result(
        checks=(
            build_check("forgets", text, coverages, findings),
            build_check("pin", text, coverages[:1], []),
            build_skipped_check("routes", text),
        ),
        previous=PreviousRelease(
            text, text, text, (Compared("search", text, 1, 2), Compared("builtin", text, text, "()")), (text,)
        ),
        stores=(StoreRecord(text, text, 1, (text,)),),
        base=text,
        loosened=(text,),
        scope=(text,),
        kept=text,
        inputs=Inputs(text, text, text, text, runtime_files={text: text}),
        build=BuildRecord("whole", text, text, text, text, (text,), (text,), text, 1, 1),
        sandbox=SandboxRecord(text, (text,)),
        sites=(SiteRecord(text, locations[0], text, text, None, text, False, None),),
        boots=(
            BootRecord(
                text,
                "release",
                True,
                text,
                1,
                1,
                None,
                None,
                ("disk",),
                (Deletion(node, text),),
                (text,),
                (text,),
                text,
            ),
        ),
    )


@cache
def make_many_findings_result():
    return make_result(*(make_forget_finding(1, first_number=number) for number in range(10_000)))


def make_long_text_result(count):
    """Return `count` findings with very long texts, made of characters that expand when escaped."""
    text = "記\x00`<" * 600
    nodes = tuple(Loss(text, "changed", text, text, ("disk",), detail=text) for _ in range(25))
    return make_result(
        *[make_forget_finding(0, message=text, remedy=f"{text}\n{text}", nodes=nodes, output=text * 9)] * count
    )
