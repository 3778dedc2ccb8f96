"""Checks that run before any boot: the pin, the generated source, the builtins and the build."""
