"""The engine that runs inside the worker, on transformers, on a CPU or a GPU."""

from asyncrl.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
