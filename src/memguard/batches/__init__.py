"""Measuring, splitting and storing batches, whatever their layout."""
