"""Reading a device's memory."""
