"""Trees of tokens, and the protocol for scoring one after a context."""
