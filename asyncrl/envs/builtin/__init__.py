"""The built-in kinds. Each is a module of that name, whose `KIND` is written as a user's would be."""
