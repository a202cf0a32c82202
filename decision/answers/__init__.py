"""From probabilities to the answers in a response."""
