"""The built-in kinds. Each is a module of that name, whose `KIND` is written as a user's would be.

A function's module may also have what a user's cannot: `prompt`, which checks a row and gives its opening messages;
`WEIGHTS`, for the parts that do not count by default; and `SECONDS`, after which the answer has timed out.
Any module may have `problem`, which makes the row of a given number where the config names no data.
"""
