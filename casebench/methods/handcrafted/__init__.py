"""Descriptors that need no training."""
