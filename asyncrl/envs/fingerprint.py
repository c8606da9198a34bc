"""A checksum of an environment's code: its file, and the files of the same project that it imports, however deep."""

import ast
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path


def code_fingerprint(file: Path, root: Path, belongs: Callable[[Path], bool]) -> str:
    """`root` is where absolute imports start. The source is read, not run, so an import in a function counts too."""
    sources, waiting = {}, [file]
    while waiting:
        if (current := waiting.pop()) not in sources:
            sources[current] = current.read_bytes().replace(b"\r\n", b"\n")
            waiting += [each for each in _imports(sources[current], current, root) if belongs(each) and each.is_file()]
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()


def _imports(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Every file that an import statement could mean."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # compiled, or never really imported
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                path = file.parents[min(level, len(file.parents)) - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    path /= part
                    yield from (path.with_name(f"{part}.py"), path / "__init__.py")
