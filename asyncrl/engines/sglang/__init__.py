"""The engine that samples from SGLang over HTTP. See docs/scaling.md.

The worker either starts a server and supervises it, or attaches to one that someone else runs.

- engine.py samples. prompts.py builds its requests, client.py sends them, and responses.py reads the answers.
  routes.py collects a mixture's routes from them, and cancellation.py aborts a request that is no longer wanted.
- server.py keeps a healthy connection. flags.py and process.py start a server, and inspection.py checks it.
  memory.py holds it to a share of a GPU.
- adapters.py keeps the policy versions loaded. slots.py chooses which, and upload.py serialises them.
- targets.py knows which layers SGLang can adapt, and served_adapter.py translates an adapter for it.
"""

from asyncrl.engines.sglang.engine import SGLangEngine

__all__ = ["SGLangEngine"]
