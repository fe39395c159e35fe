"""Setting the guard up from a config file."""
