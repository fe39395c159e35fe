"""Running one batch, whole or as micro-batches, with the gradient of the whole."""
