"""Render a gate result. Each output format has its own module."""
