"""Runs in the replica: it starts the engine, and sends it requests."""
