"""Corrects a model's lean: what it answers whatever the text says."""
