"""Method definitions: networks, losses and hyperparameters."""
