"""Helpers, fixtures and data that the tests share."""
