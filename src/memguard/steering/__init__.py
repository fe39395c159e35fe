"""Steering a memguard sampler: finding it, following its batches, and changing its plan on all ranks at once."""
