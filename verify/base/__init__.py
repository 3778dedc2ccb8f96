"""General-purpose support: errors, files, git, text formatting, and host and run resources."""
