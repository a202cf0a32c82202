"""Runs in vLLM's engine core: it decides what each step computes."""
