"""Runs in a replica of the target or of the draft model."""
