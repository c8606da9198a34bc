"""Reads a list or a dict that a table's cell holds as Python or numpy prints it, which is how pandas saves one."""

import ast
import re
import warnings
from typing import Any

# Both match an escape too, so that each escaped quote of an unclosed text does not start another search.
# A quoted text, or what numpy writes around a list: "array(" and ", dtype=object)".
_TEXT_OR_ARRAY = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\\.)|array(?=\()|,\s*dtype=['"]?[\w<]+['"]?""")
# A quoted text, a number or a closing brace, with the space after it if another item follows without a comma.
_ITEM_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\\.|[\d.]+|\})(\s+(?=['"{\d-]))?""")


def parse_printed(text: str) -> Any:
    """Returns the list or the dict, or the text itself if it is neither."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    source = _TEXT_OR_ARRAY.sub(lambda match: match[1] or "", text.strip())
    source = _ITEM_AND_GAP.sub(lambda match: match[1] + (", " if match[2] else ""), source)
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # The last two mean deep nesting.
        return text
    return parsed if isinstance(parsed, list | dict) else text
