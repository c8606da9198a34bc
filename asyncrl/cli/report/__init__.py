"""Reading a run, live or finished."""
