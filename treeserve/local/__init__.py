"""Models in this process, with no cluster."""
