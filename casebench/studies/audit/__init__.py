"""Check a dataset for shortcuts and leakage."""
