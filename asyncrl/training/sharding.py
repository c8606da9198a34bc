"""Dividing a frozen model's layers among the ranks, with FSDP2. Each is gathered for the moment that it runs."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asyncrl.runtime.errors import UserError


def shard(model: Any, body: Any, trained: Collection[torch.nn.Parameter], device: torch.device) -> None:
    """The adapter stays whole on every rank, so a checkpoint fits any number. So do all parts but `body`'s layers.

    The model comes from mapped files, and only one layer at a time is whole on the device.
    """
    layers = [each for each in body.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
    if not layers:
        raise UserError("This architecture has no layers to shard by. Set learner.sharded = false.")
    divided = {parameter for layer in layers for parameter in layer.parameters()} - set(trained)
    whole = set(model.parameters()) - divided
    for tensor in (*whole, *model.buffers()):
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for module in (*layers, body):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
