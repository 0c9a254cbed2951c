"""Data files that ship in the wheel. CREDITS.md says where each comes from."""
