"""Bodies from a user's SMPL, SMPL-H or SMPL-X files."""
