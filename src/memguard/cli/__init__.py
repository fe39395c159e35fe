"""The ``memguard`` command: its arguments, and what it prints."""
