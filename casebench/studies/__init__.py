"""Workflows that combine generation, training and scoring."""
