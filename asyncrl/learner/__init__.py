"""The service that owns a run: it hands out problems, trains on the groups that come back, and publishes weights."""
