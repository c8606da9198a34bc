"""Records a program's writes to a folder with strace, and gives the folder as a crash after each would leave it.

The disk promises no more than POSIX does. Bytes are safe once their file is synced, and a name once its folder is.
"""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

CALLS = "openat,write,pwrite64,ftruncate,fsync,fdatasync,rename,unlink,unlinkat,mkdir,rmdir"
CRASHES = {
    "the process is killed": (False, False),
    "unsynced bytes are lost": (True, False),
    "unsynced bytes and names are lost": (True, True),
}

_LINE = re.compile(r"\d+ +(?P<call>\w+)\((?P<arguments>.*)\) += (?P<result>\d+)")
_ESCAPED = r"((?:\\x[0-9a-f]{2})*)"


@dataclass
class Node:
    """A file's bytes or a folder's entries: as the program sees them, and as of the last sync."""

    live: bytes | dict
    synced: bytes | dict = field(init=False)

    def __post_init__(self):
        self.sync()

    def sync(self):
        self.synced = dict(self.live) if isinstance(self.live, dict) else self.live


class Disk:
    """A model of one folder, which is empty at first."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._root = Node({})

    def image(self, loses_bytes=False, loses_names=False) -> dict[str, bytes | None]:
        """Returns what a crash leaves, by relative path. None stands for a folder."""
        image = {}

        def visit(folder, prefix):
            for name, node in (folder.synced if loses_names else folder.live).items():
                if isinstance(node.live, dict):
                    image[prefix + name] = None
                    visit(node, f"{prefix}{name}/")
                else:
                    image[prefix + name] = node.synced if loses_bytes else node.live

        visit(self._root, "")
        return image

    def apply(self, line: str) -> str | None:
        """Applies a line of strace's. Returns a description of it, or None if it changes nothing in the folder."""
        match = _LINE.match(line)
        if not match:
            return None
        call = match["call"]
        arguments = match["arguments"]
        strings = [_unescaped(text) for text in re.findall(f'"{_ESCAPED}"', arguments)]
        descriptor = re.match(rf"\w+<{_ESCAPED}>", arguments)
        path = Path(_unescaped(descriptor[1]).decode() if descriptor else "")
        if call not in ("write", "pwrite64") and strings:
            path /= strings[0].decode()
        if not path.is_relative_to(self._folder) or (call == "openat" and not re.search("O_CREAT|O_TRUNC", arguments)):
            return None

        last_argument = arguments.rpartition(", ")[2]
        match call:
            case "openat":
                file = self._node(path.parent).live.setdefault(path.name, Node(b""))
                file.live = b"" if "O_TRUNC" in arguments else file.live
            case "write":  # Every plain write here is to the end of its file.
                self._node(path).live += strings[0][: int(match["result"])]
            case "pwrite64":
                file = self._node(path)
                start = int(last_argument)
                file.live = file.live[:start].ljust(start, b"\0") + strings[0] + file.live[start + len(strings[0]) :]
            case "ftruncate":
                file = self._node(path)
                file.live = file.live[: int(last_argument)].ljust(int(last_argument), b"\0")
            case "fsync" | "fdatasync":
                self._node(path).sync()
            case "rename":
                target = Path(strings[1].decode())
                self._node(target.parent).live[target.name] = self._node(path.parent).live.pop(path.name)
            case "mkdir":
                self._node(path.parent).live[path.name] = Node({})
            case _:
                del self._node(path.parent).live[path.name]
        return f"{call} {path.relative_to(self._folder)}"

    def _node(self, path: Path) -> Node:
        node = self._root
        for name in path.relative_to(self._folder).parts:
            node = node.live[name]
        return node


def record(command: list, trace: Path, **options) -> list[str]:
    """Runs a command and its children, and returns their successful calls in the order in which they ended."""
    flags = ["-f", "--seccomp-bpf", "-z", "-y", "-xx", "-s", str(1 << 24), "-e", f"trace={CALLS}", "-o", trace]
    subprocess.run(["strace", *flags, *command], check=True, **options)
    return calls_in(trace)


def calls_in(trace: Path) -> list[str]:
    """Returns a line for each call. strace breaks the line of one that overlapped with another thread's."""
    return trace.read_text().replace(" <unfinished ...>\n)", ")").splitlines()


def read_image(folder: Path) -> dict[str, bytes | None]:
    return {str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes() for path in folder.rglob("*")}


def write_image(folder: Path, image: dict[str, bytes | None]) -> None:
    folder.mkdir()
    for name, content in sorted(image.items()):
        if content is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(content)


def _unescaped(text: str) -> bytes:
    return bytes.fromhex(text.replace("\\x", ""))
