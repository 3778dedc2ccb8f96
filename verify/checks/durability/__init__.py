"""The durability modules of `verify.checks`."""
