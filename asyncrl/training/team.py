"""The ranks of one learner, and what passes between them. Nothing is pickled."""

import threading
from datetime import timedelta
from typing import Any

import msgpack
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_FOREVER = timedelta(days=3650)  # a connection that closes still ends the wait


class Team:
    """Rank 0 gives orders, for which the others wait without limit. Every other wait has the deadline."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, seconds: float) -> None:
        self.rank, self.size, self.device, deadline = rank, size, device, timedelta(seconds=seconds)
        self.turn = threading.Lock()  # held by rank 0 while an order is out
        self.bind_thread()
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=max(deadline, timedelta(hours=1))
        )
        self._orders = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._answers = dist.new_group(backend="gloo", timeout=deadline)

    def bind_thread(self) -> None:
        """Each thread has a current GPU of its own."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def send(self, rank: int, message: Any) -> None:
        data, group = bytearray(msgpack.packb(message, default=_packed)), self._answers if self.rank else self._orders
        dist.send(torch.tensor([len(data)]), rank, group)
        dist.send(torch.frombuffer(data, dtype=torch.uint8), rank, group)

    def receive(self, rank: int) -> Any:
        group = self._orders if self.rank else self._answers
        dist.recv(size := torch.zeros(1, dtype=torch.long), rank, group)
        dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank, group)
        return msgpack.unpackb(data.numpy(), ext_hook=_unpacked)

    def add_up(self, own: Tensor) -> Tensor:
        dist.all_reduce(own)
        return own

    def most(self, own: int) -> int:
        dist.all_reduce(value := torch.tensor([own], device=self.device), dist.ReduceOp.MAX)
        return int(value)

    def close(self) -> None:
        dist.destroy_process_group()


def _packed(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(ord(array.dtype.char), array.tobytes())


def _unpacked(code: int, data: bytes) -> np.ndarray:
    return np.frombuffer(data, chr(code)).copy()
