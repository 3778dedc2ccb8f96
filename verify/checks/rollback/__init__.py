"""Check an upgrade from the previous release, and a rollback to it."""
