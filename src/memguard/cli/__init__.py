"""The ``memguard`` command, one module a subcommand."""
