"""Meshes, noise and JIT compilation, shared by `people` and `render`."""
