"""Measures answers against their labels, and shows the figures."""
