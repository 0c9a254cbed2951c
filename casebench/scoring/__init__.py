"""Score submissions against a dataset."""
