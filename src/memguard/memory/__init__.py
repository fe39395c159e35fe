"""Measuring and predicting a device's memory, and the host reserve behind it."""
