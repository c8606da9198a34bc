"""The work of `asyncrl eval`: sampling held-out problems, and the statistics of their rewards."""
