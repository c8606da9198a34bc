"""Imports what a learner and a worker need. The fork server loads this module once, for all of its children."""

import gc
import importlib

MODULES = [
    "asyncrl.cli.app",
    "asyncrl.learner.service",
    "asyncrl.rollout.worker",
    "asyncrl.stages.service",
    "benchmarks.harness.cluster",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]

# An import makes little garbage, and looking for it takes a quarter of the time.
gc.disable()
for module in MODULES:
    importlib.import_module(module)
gc.freeze()  # A child's collections would otherwise copy every page that it shares with the server.
gc.enable()
