"""The adapter for a script that tells the guard nothing: ``protect`` and ``memguard run``."""
