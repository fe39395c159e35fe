"""The ways in: Lightning, transformers, a loop that the user writes, and any script."""
