"""Fuzzes asyncrl's parsers. Each must end within a time and a memory limit, and raise only its documented error.

Each module in `targets` has three things: `SEEDS`, a list of valid inputs; `mutate(data, mutator)`, which returns a
changed input; and `check(data)`, which parses one and lets any undocumented error escape.
"""

TARGETS = ("wire", "deltas", "tool_calls", "gateway", "tinker_requests", "rows")
