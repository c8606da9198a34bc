"""Images as data: how they are read, and how they sit in rows, messages and tokens. See docs/data.md#images."""
