"""Find loosenings: changes to the contract or the lock that make the gate allow what it would have blocked."""
