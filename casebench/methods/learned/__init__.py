"""Methods that `train` fits."""
