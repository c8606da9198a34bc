"""What the built-in kinds grade with."""
