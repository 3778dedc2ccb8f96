"""The gate: run the preflight checks and the trials, then check the histories."""
