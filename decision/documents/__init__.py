"""Contexts that are longer than a piece: cutting them, and combining what is found."""
