"""From the rows of a table to contexts, and from answers to its new columns."""
