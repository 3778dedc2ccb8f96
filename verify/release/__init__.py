"""Attest and sign a passing gate run, and publish only an artifact whose signature verifies."""
