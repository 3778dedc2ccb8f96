"""Format the values of a measurement as text that all output formats share."""

from verify.base.text import format_count, format_list
from verify.evaluation.compare import RecallComparison
from verify.evaluation.effect_analysis import PairedDifference
from verify.evaluation.plan import BASELINE_CONDITION_ID, RECALL_MEASURE
from verify.evaluation.results import AblationResults, ConditionResult
from verify.evaluation.statistics import Estimate

VERDICT_LABELS = frozendict(
    {"improved": "IMPROVED", "not-shown": "NOT-SHOWN", "regressed": "REGRESSED", "tradeoff": "TRADE-OFF"}
)
_MAX_LISTED_ID_COUNT = 12
_MIN_PRINTED_P_VALUE = 0.0001  # the smallest with four decimals


def format_score(estimate: Estimate | None) -> str:
    if estimate is None:
        return "not scored"
    return f"{estimate.value:.1%} ({estimate.low * 100:.1f} to {estimate.high * 100:.1f})"


def format_change(estimate: Estimate) -> str:
    return f"{estimate.value * 100:+.1f} ({estimate.low * 100:+.1f} to {estimate.high * 100:+.1f})"


def format_p_value(p_value: float) -> str:
    return f"p < {_MIN_PRINTED_P_VALUE}" if p_value < _MIN_PRINTED_P_VALUE else f"p = {p_value:.4f}"


def format_win_loss_counts(paired: PairedDifference | RecallComparison) -> str:
    return f"+{len(paired.wins)}/-{len(paired.losses)}, {format_p_value(paired.p_value)}"


def format_comparison_fields(result: RecallComparison) -> list[tuple[str, str]]:
    """Return the non-empty (term, value) pairs that describe `result`."""
    floor_text = f"{result.floor} net wins for p <= {result.alpha:g}"
    if result.losses:
        loss_count_text = format_count(len(result.losses), "loss", "losses")
        floor_text += f"; against {loss_count_text} it takes {result.wins_needed} wins"
    fields = [
        ("paired", f"{format_win_loss_counts(result)} over {format_count(result.pairs, 'query', 'queries')}"),
        ("floor", floor_text),
        ("wins", format_list(result.wins, _MAX_LISTED_ID_COUNT)),
        ("losses", format_list(result.losses, _MAX_LISTED_ID_COUNT)),
        ("unpaired", format_list(result.unpaired, _MAX_LISTED_ID_COUNT)),
    ]
    if result.change:
        rates_text = f"{result.base_hit_at_k:.1%} to {result.new_hit_at_k:.1%}"
        change_text = f"a change of {format_change(result.change)} points with its 95% interval"
        fields.append((f"hit@{result.k}", f"{rates_text}, {change_text}"))
    if result.latency_ratio:
        fields.append(("latency", f"{result.latency_ratio:.2f}x"))
    fields += _format_guard_fields(result)
    return [(term, value) for term, value in fields if value]


def _format_guard_fields(result: RecallComparison) -> list[tuple[str, str]]:
    base = result.base
    new = result.new
    counts_by_guard = {
        "nonsense": f"{new.nonsense_empty}/{new.nonsense} empty, from {base.nonsense_empty}/{base.nonsense}",
        "leaks": f"{new.leaks}, from {base.leaks}",
        "deletions": f"{result.new_deletions} outside the rules, from {result.base_deletions}",
        "errors": f"{new.errors}, from {base.errors}",
    }
    fields = []
    for name, guard in result.guards.items():
        text = counts_by_guard[name]
        if guard.added:
            text += f"; new: {format_list(guard.added)}"
        fields.append((name, text))
    return fields


def format_verdict_line(result: RecallComparison) -> str:
    floor_text = f"{len(result.wins) - len(result.losses):+} net against a floor of {result.floor}"
    return f"{VERDICT_LABELS[result.verdict]}: {result.reason} ({floor_text})"


def format_measure_name(results: AblationResults, measure: str) -> str:
    return f"hit@{results.k}" if measure == RECALL_MEASURE else measure


def format_condition_title(row: ConditionResult) -> str:
    if row.condition == BASELINE_CONDITION_ID:
        return f"{row.condition} {row.component or 'the unmodified soul'}"
    if not row.component:
        return row.condition
    preposition = "with" if row.adds else "without"
    return f"{row.condition} {preposition} {row.component}"


def format_component_effect(row: ConditionResult) -> str:
    if row.reading is None:
        return "" if row.condition == BASELINE_CONDITION_ID else f"merge with {BASELINE_CONDITION_ID} for a reading"
    default_name = "what it adds" if row.adds else "what it removes"
    return f"{row.component or default_name}: {row.reading.upper()} ({row.reason})"


def format_release_status(row: ConditionResult) -> str:
    return f"{row.standing} ({row.standing_reason})" if row.standing_reason else row.standing


def format_failures(row: ConditionResult) -> list[str]:
    lines = []
    for kind, summary in row.failures.items():
        ellipsis = ", ..." if summary.count > len(summary.examples) else ""
        lines.append(f"{kind} {summary.count} ({', '.join(summary.examples)}{ellipsis})")
    return lines


def format_seed_scores(row: ConditionResult, measure: str) -> str:
    entries = []
    for seed, mean in zip(row.seeds, row.scores[measure].by_seed, strict=True):
        entries.append(f"{seed}: not scored" if mean is None else f"{seed}: {mean:.1%}")
    return ", ".join(entries)


def describe_statistical_method(results: AblationResults) -> str:
    confidence_percent = 100 * (1 - results.alpha_each)
    return (
        f"Scores have 95% intervals. Changes from {BASELINE_CONDITION_ID} are in points, "
        f"with {confidence_percent:.4g}% intervals. "
        f"Corrected for {format_count(results.comparisons, 'condition')}, a change counts when "
        f"p is at most {results.alpha_each:.4g}: a floor of {results.floor} net wins."
    )


def format_shared_fields(results: AblationResults) -> list[tuple[str, str]]:
    """Return the (term, value) pairs that apply to every row of `results`."""
    first_row = results.rows[0]
    commit_text = first_row.origin.commit or "none"
    if any(row.origin.dirty for row in results.rows):
        commit_text += ", with uncommitted changes"
    embedder_models = sorted({model for row in results.rows for model in row.embedder_models})
    fields = [
        ("plan", f"{results.plan} {results.plan_sha256}"),
        ("commit", commit_text),
        ("seeds", ", ".join(map(str, first_row.seeds))),
        ("model", ", ".join(f"{name} = {value}" for name, value in first_row.model.items()) or "none stated"),
        ("embedder", ", ".join(embedder_models) or "none was requested"),
    ]
    if results.not_run:
        fields.append(("not run", ", ".join(results.not_run)))
    return fields
