"""The settings of `asyncrl tinker-server`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from asyncrl.config.loading import apply_override
from asyncrl.config.section import Section, Text
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.validation import validate


class Tinker(Section):
    """The `tinker` settings: what the server offers, and its limits."""

    names: list[Text] = []
    """Other names by which clients may ask for the model, such as the hub's name of a model in a folder."""
    teachers: list[Text] = []
    """Other models that clients may sample from, and not train. Each has an engine of its own."""
    targets: list[Text] = []
    """The layers that every adapter has, as `lora.targets` names them. Default: all."""
    max_rank: PositiveInt = 128
    """The highest rank of an adapter. SGLang reserves memory for `max_adapters` + 4 adapters of this rank."""
    max_adapters: PositiveInt = 8
    """The most training clients at once. A session may also sample from this many sets of weights at once."""
    max_snapshots: PositiveInt = 8
    """How many of a training client's sampling clients without a checkpoint stay usable: those used most recently."""
    max_sessions: PositiveInt = 256
    """The most `ServiceClient`s at once."""
    max_request_mb: PositiveFloat = 64.0
    """The largest request. The SDK splits a batch at 5 MB, so only a single datum or prompt can exceed this."""
    max_queue_mb: PositiveFloat = 256.0
    """How much one training client may have waiting, and one session for sampling. The SDK waits and tries again."""
    max_sequences: PositiveInt = 8192
    """The most replies that one session may have waiting or in progress. The SDK waits and tries again."""
    session_timeout: PositiveFloat = 120.0
    """A session is freed after this many seconds without a heartbeat, which a running program sends every 10. When
    a new training client needs its place, 25 are enough."""
    idle_timeout: PositiveFloat = 86400.0
    """A training client is freed after this many seconds without a request, even though its program is running."""
    reorder_timeout: PositiveFloat = 60.0
    """The seconds for which requests wait for an earlier one that has not arrived. Its step is then left out."""


class TinkerServerConfig(Section):
    """The model as the command names it, and the settings that follow it."""

    model: Text
    """The base model: a name on the hub, or a folder."""
    run_dir: Text = "runs/tinker"
    """The folder for checkpoints, and for the key."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The dtype that the model computes in. `auto` means bfloat16 on a GPU that has it, and float32 on a CPU."""
    image_args: dict[str, Any] = {}
    """The settings of a vision model's image processor."""
    tinker: Tinker = Tinker()
    learner: Learner = Learner()
    rollout: Rollout = Rollout()

    @property
    def folder(self) -> Path:
        return Path(self.run_dir).expanduser().absolute()


def load_tinker_config(model: str, overrides: Sequence[str]) -> TinkerServerConfig:
    tree: dict[str, Any] = {}
    for override in overrides:
        apply_override(tree, override)
    return validate(TinkerServerConfig, tree | {"model": model})
