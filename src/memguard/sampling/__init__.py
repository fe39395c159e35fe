"""One packer, the Lhotse and torch samplers around it, and the guard's steering of them, which begins in ``data``."""
