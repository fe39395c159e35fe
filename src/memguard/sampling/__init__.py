"""One packer, and the Lhotse and torch samplers around it."""
