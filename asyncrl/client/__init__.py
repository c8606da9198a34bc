"""The API for one's own loop, under Tinker's names. It runs in the user's process."""
