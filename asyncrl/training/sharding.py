"""Shards a frozen model's layers across the ranks with FSDP2. A layer is gathered only while it runs."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asyncrl.runtime.errors import UserError


def shard(model: Any, body: Any, trained: Collection[torch.nn.Parameter], device: torch.device) -> None:
    """Moves `model` to the device, with the frozen weights of `body`'s layers sharded and all else replicated.

    The `trained` parameters stay whole on every rank, so a checkpoint fits any number of ranks. The model's weights
    are memory-mapped files at this point, and only one layer at a time is whole on the device.
    """
    layers = [module for module in body.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    if not layers:
        raise UserError("This architecture has no layers to shard by. Set learner.sharded = false.")
    sharded = {parameter for layer in layers for parameter in layer.parameters()} - set(trained)
    replicated = set(model.parameters()) - sharded
    for tensor in (*replicated, *model.buffers()):
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for module in (*layers, body):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=replicated)
