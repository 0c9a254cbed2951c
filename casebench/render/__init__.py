"""Render a mesh with a camera, lights and a background."""
