"""Telling whether a step will fit, and finishing one that does not without calling it again."""
