"""Export a dataset as Parquet or WebDataset shards, and read an export back."""
