"""Segment and recolour the garments in an image."""
