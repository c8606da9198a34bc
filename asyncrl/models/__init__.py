"""A base model: its files, its layers, the adapter that fits it, and its forward pass."""
