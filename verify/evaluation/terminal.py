"""Format measurements as plain lines for a terminal."""

from collections.abc import Iterable, Iterator

from verify.base.text import escape_for_terminal, format_count, format_list
from verify.evaluation import formatting
from verify.evaluation.compare import RecallComparison
from verify.evaluation.recall_run import RecallRun
from verify.evaluation.results import AblationResults, ConditionResult

_MAX_LISTED_ID_COUNT = 8
_MAX_LISTED_PROBLEM_COUNT = 8
_TERM_COLUMN_WIDTH = 14
_SHORT_DIGEST_LENGTH = 8

type _Field = tuple[str, str]  # a term and its value


def format_recall_lines(run: RecallRun) -> Iterator[str]:
    yield from _format_table(
        [
            *_format_score_fields(run),
            *_format_guard_fields(run),
            *_format_latency_and_embedder_fields(run),
            *_format_miss_fields(run),
            *_format_notes_and_problems(run.notes, run.problems),
        ]
    )
    query_count_text = format_count(len(run.queries), "query", "queries")
    if run.is_complete:
        yield f"MEASURED: {query_count_text}"
    else:
        yield f"INCOMPLETE: {format_count(run.metrics.errors, 'error')} in {query_count_text}"


def format_comparison_lines(result: RecallComparison) -> Iterator[str]:
    yield from _format_table(formatting.format_comparison_fields(result))
    yield from _format_table(_format_notes_and_problems(result.notes, result.problems))
    yield formatting.format_verdict_line(result)


def format_ablation_lines(results: AblationResults) -> Iterator[str]:
    digests = results.rows[0].origin.fixtures
    fixtures_text = ", ".join(f"{name} {digest[:_SHORT_DIGEST_LENGTH]}" for name, digest in digests.items())
    yield from _format_table([*formatting.format_shared_fields(results), ("fixtures", fixtures_text)])
    for row in results.rows:
        yield ""
        yield escape_for_terminal(f"{formatting.format_condition_title(row)}: {formatting.format_release_status(row)}")
        yield from _format_table(_format_condition_fields(results, row))
    yield ""
    yield formatting.describe_statistical_method(results)
    if not results.is_complete:
        yield f"INCOMPLETE: {', '.join(row.condition for row in results.rows if row.problems)}"


def _format_score_fields(run: RecallRun) -> Iterator[_Field]:
    metrics = run.metrics
    hits_text = f"{metrics.hit_at_k:.1%} ({metrics.hits} of {metrics.answerable})"
    if metrics.errors:
        hits_text += ", with errors as misses"
    yield f"hit@{run.k}", hits_text
    yield "MRR", f"{metrics.mrr:.3f}"
    yield f"recall@{run.k}", f"{metrics.recall_at_k:.3f}"
    yield f"precision@{run.k}", f"{metrics.precision_at_k:.3f}"


def _format_guard_fields(run: RecallRun) -> Iterator[_Field]:
    nonsense_text = f"{run.metrics.nonsense_empty}/{run.metrics.nonsense} empty"
    if false_positive_ids := run.false_positive_ids:
        nonsense_text += f"; answered: {format_list(false_positive_ids)}"
    yield "nonsense", nonsense_text
    leaks_text = str(run.metrics.leaks)
    if leaks := run.leak_identifiers:
        leaks_text += f": {format_list(leaks)}"
    yield "leaks", leaks_text
    losses = run.deleted.loss_identifiers
    yield "deletions", f"{run.deleted.by_rule} by rule, {len(losses)} outside the rules {format_list(losses)}".strip()


def _format_latency_and_embedder_fields(run: RecallRun) -> Iterator[_Field]:
    metrics = run.metrics
    if metrics.median_seconds is not None and metrics.p95_seconds is not None:
        yield "latency", f"median {metrics.median_seconds * 1000:.1f} ms, p95 {metrics.p95_seconds * 1000:.1f} ms"
    if run.embedder_models and run.recording_sha256:
        mode = "recorded" if run.relayed else "replayed"
        yield "embedder", f"{', '.join(run.embedder_models)}, {mode}"


def _format_miss_fields(run: RecallRun) -> Iterator[_Field]:
    for reason in run.metrics.misses:
        query_ids = [result.id for result in run.queries if result.miss == reason and result.relevant]
        yield reason.replace("-", " "), f"{len(query_ids)}: {format_list(query_ids, _MAX_LISTED_ID_COUNT)}"


def _format_condition_fields(results: AblationResults, row: ConditionResult) -> Iterator[_Field]:
    yield "change", row.change
    for measure, score in row.scores.items():
        text = formatting.format_score(score.mean)
        if score.paired:
            text += f"; {formatting.format_change(score.paired.change)}"
            text += f", {formatting.format_win_loss_counts(score.paired)}"
        yield formatting.format_measure_name(results, measure), text
    yield "failures", "; ".join(formatting.format_failures(row))
    yield "reading", formatting.format_component_effect(row)
    yield from _format_notes_and_problems((), row.problems)


def _format_notes_and_problems(notes: tuple[str, ...], problems: tuple[str, ...]) -> Iterator[_Field]:
    for note in notes:
        yield "note", note
    for problem in problems[:_MAX_LISTED_PROBLEM_COUNT]:
        yield "problem", problem


def _format_table(fields: Iterable[_Field]) -> Iterator[str]:
    """Yield a line for each line of each non-empty value. Only a value's first line has the term."""
    for term, value in fields:
        if not value:
            continue
        for index, line in enumerate(value.split("\n")):
            label = "" if index else term
            yield escape_for_terminal(f"  {label:<{_TERM_COLUMN_WIDTH}} {line}")
