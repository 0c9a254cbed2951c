"""Dataset generators."""
