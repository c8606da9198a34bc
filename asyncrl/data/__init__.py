"""Reads the user's data files, and finds prompts, chats and preferences in their rows.

Every file format is first converted to one JSON text for each row. A row is parsed only when it is asked for.
"""
