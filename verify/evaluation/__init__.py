"""Measure retrieval quality with the gate's build, sandbox and witnesses: `recall`, `compare` and `ablate`."""
