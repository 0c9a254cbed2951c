"""The dataset type, its layouts, and image input and output."""
