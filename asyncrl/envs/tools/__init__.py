"""Tools: Python functions that the model can call. rendering/ has the formats in which models write a call."""
