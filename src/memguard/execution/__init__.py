"""Running one batch as pieces, with the gradient of the whole."""
