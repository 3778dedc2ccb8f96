"""The text of a report: summaries, scope, reproduction steps and redaction."""
