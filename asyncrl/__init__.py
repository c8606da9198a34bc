"""Asynchronous reinforcement learning for language models.

__init__.pyi lists the public API. Each name is imported when it is first used, so that `import asyncrl` loads no torch.
"""

import lazy_loader

_import_name, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "types"]


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _import_name(name)
