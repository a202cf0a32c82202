"""From fields and contexts to the model's tokens."""
