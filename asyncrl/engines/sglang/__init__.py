"""SGLang over HTTP: a server that the worker starts and watches, or one that it attaches to. See docs/sglang.md."""

from asyncrl.engines.sglang.engine import SGLangEngine

__all__ = ["SGLangEngine"]
