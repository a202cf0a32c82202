"""Reads the texts and labels of files and tables."""
