"""Parse, compare and edit store snapshots."""
