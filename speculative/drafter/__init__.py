"""In the drafter: the sequences that it keeps, and the loop that continues them."""
