"""`asyncrl export`."""
