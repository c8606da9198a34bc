"""Images as data: reading them, and their place among tokens and in messages. See docs/images.md."""
