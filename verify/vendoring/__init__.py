"""Copy a runtime from a directory, an archive or a URL into the repository, and pin it."""
