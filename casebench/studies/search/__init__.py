"""Search unlabelled images for the identity in a query image."""
