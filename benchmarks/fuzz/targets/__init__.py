"""One module for each family of parsers."""
