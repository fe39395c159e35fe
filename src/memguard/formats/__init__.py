"""What memguard stores: the dump, the run log and the plan file."""
