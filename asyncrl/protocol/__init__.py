"""What the learner and the workers say to each other, and the keys and sockets that carry it. See docs/formats.md."""
