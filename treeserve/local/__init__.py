"""Models in this process, with no cluster."""

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NO_EMBEDDER = "none"
