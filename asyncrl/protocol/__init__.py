"""The messages between the learner and its workers, and the keys and sockets that carry them. See docs/formats.md."""
