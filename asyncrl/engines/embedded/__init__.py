"""The engine that runs in the worker's own process, on transformers, on a CPU or a GPU.

engine.py schedules requests, caches.py and kv_pool.py hold the KV cache, lora.py applies adapters, and decoding.py
samples tokens from logits. On a GPU, decode_graphs.py runs most steps as CUDA graphs.
"""

from asyncrl.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
