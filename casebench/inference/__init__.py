"""Embedding images with any supported model."""
