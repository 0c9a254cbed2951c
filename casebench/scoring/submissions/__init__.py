"""Submission formats."""
