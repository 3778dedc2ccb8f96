"""Build and schedule the trials. Each kind of trial has its own module."""
