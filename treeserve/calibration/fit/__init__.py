"""Fits a profile to scores, embeddings and labels. It reads no file, and runs no model."""
