"""The checksum of a user's environment code."""

import ast
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path


def code_fingerprint(file: Path, root: Path, is_in_project: Callable[[Path], bool]) -> str:
    """Returns a checksum of `file` and of the project's files that it imports, directly or not.

    Absolute imports start at `root`. The source is parsed and not run, so an import inside a function counts too.
    """
    sources: dict[Path, bytes] = {}
    pending = [file]
    while pending:
        current = pending.pop()
        if current in sources:
            continue
        sources[current] = current.read_bytes().replace(b"\r\n", b"\n")
        for imported in _imported_files(sources[current], current, root):
            if is_in_project(imported) and imported.is_file():
                pending.append(imported)
    joined = b"\0".join(sorted(sources.values()))
    return hashlib.sha256(joined).hexdigest()


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Yields every file that an import statement in the source could refer to, whether or not it exists."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file is compiled, or is never really imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            level = min(node.level, len(file.parents))
            folder = file.parents[level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(folder, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted_name: str) -> Iterator[Path]:
    """Yields a.py, a/__init__.py, a/b.py and a/b/__init__.py for the name "a.b"."""
    for part in dotted_name.split("."):
        if part:
            yield folder / f"{part}.py"
            folder /= part
            yield folder / "__init__.py"
