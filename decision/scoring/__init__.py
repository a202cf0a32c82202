"""From a compiled schema, through the model's scores, to probabilities."""
