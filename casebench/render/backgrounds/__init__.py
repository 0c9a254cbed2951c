"""Backgrounds for rendered images."""
