"""Measure which factors a model relies on."""
