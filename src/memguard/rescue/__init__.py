"""Finishing a step that does not fit, without calling it again."""
