"""The generator of the probe dataset."""
