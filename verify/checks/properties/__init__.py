"""Properties that the checker verifies on recorded histories, one per module."""
