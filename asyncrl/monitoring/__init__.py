"""Reports on a run: terminal output, status, Prometheus metrics, health checks and experiment trackers."""
