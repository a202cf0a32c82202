"""Runs in each rank: it computes a step."""
