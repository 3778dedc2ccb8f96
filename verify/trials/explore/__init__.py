"""Exploration, part of `--deep`: discover the routes, infer how to call each, and search them for losses."""
