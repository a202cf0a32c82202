"""From a schema to a tree, from its scores to probabilities, and from those to answers."""
