"""The numeric core of scoring. It reads no file."""
