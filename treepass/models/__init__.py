"""Finding and identifying weights and adapters, and the embedder. None of it imports vLLM."""
