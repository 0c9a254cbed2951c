"""Geometry and texture operations for garments."""
