"""What memguard stores: the dump, the run log, the plan and checkpoint state."""
