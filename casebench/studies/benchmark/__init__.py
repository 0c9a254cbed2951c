"""Train and score many methods at one budget."""
