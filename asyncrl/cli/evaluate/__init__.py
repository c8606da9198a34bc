"""`asyncrl eval`."""
