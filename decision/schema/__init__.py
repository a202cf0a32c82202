"""From a caller's schema to fields, each with its finite set of values."""
