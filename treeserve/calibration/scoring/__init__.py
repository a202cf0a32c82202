"""Gets scores and embeddings from a client, and keeps the scores on disk."""
