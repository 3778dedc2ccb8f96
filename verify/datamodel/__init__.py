"""The data types of trials, histories, source analysis, coverage and results."""
