"""The Python API for a training loop of your own. It follows Tinker's clients, and runs in the caller's process."""
