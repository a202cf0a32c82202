"""In the target: who gets a draft, from which source, and how deep."""
