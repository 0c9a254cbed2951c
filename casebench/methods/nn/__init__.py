"""Networks, losses and tensor transforms that methods are built from."""
