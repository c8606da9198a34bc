"""From an environment's `kind` to the function or class that it names."""

import hashlib
import importlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.envs import builtin
from asyncrl.envs.fingerprint import code_fingerprint
from asyncrl.envs.kind_versions import VERSIONS, builtin_fingerprint
from asyncrl.runtime.errors import UserError, describe, suggestion

_TOOLS = ("calculator", "python")


@dataclass(frozen=True)
class Kind:
    target: Any
    module: types.ModuleType
    source_hash: str
    is_builtin: bool


def load_kind(kind: str, code_dir: Path) -> Kind:
    """A built-in's name, "file.py:name" or "package.module:name"."""
    where, colon, name = kind.rpartition(":")
    if not colon:
        known = list(VERSIONS)
        if kind not in known:
            raise UserError(f'there is no kind "{kind}". {suggestion(kind, known)} Write your own as "file.py:name".')
        where, name = f"{builtin.__name__}.{kind}", "KIND"
    try:
        module = _run_file(code_dir / where) if where.endswith(".py") else _import(where, code_dir)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} could not be imported:\n{describe(error)}") from None
    if not callable(target := getattr(module, name, None)):
        offered = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f'{where} has no function or class "{name}". {suggestion(name, offered) if offered else ""}')
    return Kind(target, module, _fingerprint(module, code_dir), not colon)


def load_tool(name: str) -> Any:
    if name not in _TOOLS:
        raise UserError(f'there is no tool "{name}". {suggestion(name, _TOOLS)} Write your own as "file.py:name".')
    return getattr(importlib.import_module(f"asyncrl.envs.tools.{name}"), name)


def _fingerprint(module: types.ModuleType, code_dir: Path) -> str:
    """Libraries are left out: only the folder or the package that the kind is from counts."""
    if module.__file__ is None:
        return ""
    package, _, name = module.__name__.rpartition(".")
    if package == builtin.__name__:
        return builtin_fingerprint(name)
    file, ours = Path(module.__file__), Path(__file__).parent
    packages = module.__name__.split(".")[: None if file.stem == "__init__" else -1]
    root = file.parents[len(packages)]
    is_installed = module.__spec__ is not None and root != code_dir
    home = root / module.__name__.partition(".")[0] if is_installed else root
    return code_fingerprint(file, root, lambda path: path.is_relative_to(home) and not path.is_relative_to(ours.parent))


def _run_file(file: Path) -> types.ModuleType:
    """Once for each content: a file that was edited is run afresh."""
    if not file.is_file():
        raise UserError(f"there is no file {file}. Mend its name, or set rollout.code_dir to the file's folder.")
    source = file.read_bytes()
    name = f"asyncrl_user_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        _search(file.parent)
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec"), vars(module))  # noqa: S102 (the user's own code, named in their config)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(name: str, code_dir: Path) -> types.ModuleType:
    _search(code_dir)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f'there is no module "{name}". Install it, or name a file: "file.py:name".') from None


def _search(folder: Path) -> None:
    """Last on the path, so that a user's `random.py` hides nothing from the libraries."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
