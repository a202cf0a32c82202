"""What an engine's processes send each other, inside vLLM's own messages."""
