"""The SMPL-reID generator."""
