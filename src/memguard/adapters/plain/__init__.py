"""The adapter for a loop that the user writes."""
