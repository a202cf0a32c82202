"""Answers that point into a context. Each context gets branches of its own in the tree."""
