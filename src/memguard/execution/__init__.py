"""Running one batch as micro-batches, with the gradient of the whole."""
