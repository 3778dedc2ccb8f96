"""Static analysis of preprocessed C, which has no comments, macros or inactive `#if` branches."""
