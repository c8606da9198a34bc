"""The tiny model against which groups and training data are validated."""

import tempfile
from functools import cache

from asyncrl.models.files import ModelFiles
from benchmarks.harness.tiny import save_model

_FOLDER = tempfile.TemporaryDirectory()


@cache
def model_files() -> ModelFiles:
    """Returns a mixture of experts, which has two layers and sends a token to two of four experts."""
    save_model(_FOLDER.name, "qwen3", model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2)
    return ModelFiles(_FOLDER.name)
