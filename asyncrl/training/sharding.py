"""Shards a frozen model's layers across the ranks with FSDP2."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asyncrl.runtime.errors import UserError


def shard(
    model: Any, body: Any, trained: Collection[torch.nn.Parameter], device: torch.device, gathered_bytes: int
) -> None:
    """Moves `model` to the device, with the frozen weights of `body`'s layers sharded and all else replicated.

    The `trained` parameters stay whole on every rank, so a checkpoint fits any number of ranks. The model's weights
    are memory-mapped files at this point, and only one layer at a time is whole on the device.

    As many of the last layers as fit in `gathered_bytes` stay gathered between the forward and the backward pass, and
    so are gathered once for a microbatch. Each other layer is gathered once in each of the two passes.
    """
    layers = [module for module in body.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    if not layers:
        raise UserError("This architecture has no layers to shard by. Set learner.sharded = false.")
    sharded = {parameter for layer in layers for parameter in layer.parameters()} - set(trained)
    replicated = set(model.parameters()) - sharded
    for tensor in (*replicated, *model.buffers()):
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for layer in reversed(layers):
        gathered_bytes -= sum(parameter.nbytes for parameter in layer.parameters() if parameter in sharded)
        fully_shard(layer, mesh=mesh, reshard_after_forward=gathered_bytes < 0, ignored_params=replicated)
    fully_shard(body, mesh=mesh, reshard_after_forward=True, ignored_params=replicated)
