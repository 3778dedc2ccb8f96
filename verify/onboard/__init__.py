"""First-run commands: draft a contract for an existing repository, and diagnose the host."""
