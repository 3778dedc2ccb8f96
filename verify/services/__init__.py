"""Mock services that a soul calls. They run in the gate, and the sandbox routes the soul's connections to them."""
