"""The contract and the lock, as immutable typed values."""

CONTRACT_FILENAME = "soul-contract.toml"
