"""The ranks of one learner, and what passes between them. Nothing is pickled."""

import secrets
import threading
import time
from datetime import timedelta
from typing import Any

import msgpack
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from asyncrl.runtime.errors import UserError

_MEETING_SECONDS = 3600
_FOREVER = timedelta(days=3650)  # a connection that closes still ends the wait


class RankGroup:
    """Rank 0 gives orders, for which the others wait without limit. Every other wait has the deadline."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, seconds: float) -> None:
        self.rank, self.size, self.device, deadline = rank, size, device, timedelta(seconds=seconds)
        self.turn = threading.Lock()  # held by rank 0 while an order is out
        self.bind_thread()
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._deadline, store = deadline, _meet(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=deadline)
        self._orders = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._answers = dist.new_group(backend="gloo", timeout=deadline)

    def bind_thread(self) -> None:
        """Each thread has a current GPU of its own."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def send(self, rank: int, message: Any) -> None:
        data, group = bytearray(msgpack.packb(message, default=_packed)), self._answers if self.rank else self._orders
        for part in (torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)):
            if sending := dist.isend(part, rank, group):
                sending.wait(self._deadline)

    def receive(self, rank: int) -> Any:
        group = self._orders if self.rank else self._answers
        dist.recv(size := torch.zeros(1, dtype=torch.long), rank, group)
        dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank, group)
        return msgpack.unpackb(data.numpy(), ext_hook=_unpacked)

    def all_reduce(self, own: Tensor) -> Tensor:
        dist.all_reduce(own)
        return own

    def most(self, own: int) -> int:
        dist.all_reduce(value := torch.tensor([own], device=self.device), dist.ReduceOp.MAX)
        return int(value)

    def close(self) -> None:
        if self.device.type == "cpu":  # NCCL would wait for ranks that have gone
            dist.destroy_process_group()


def _meet(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that is new to every rank. torchrun's outlives them, and its machines count restarts apart.

    Each other rank states a token of its own, learns rank 0's under it, and confirms that.
    """
    own, began = secrets.token_hex(8), time.monotonic()
    store.set(f"rank/{rank}", own)
    while time.monotonic() - began < _MEETING_SECONDS:
        if rank == 0:
            for other in (other for other in range(1, size) if store.check([f"rank/{other}"])):
                store.set(f"leader/{store.get(f'rank/{other}').decode()}", own)
            if store.check([f"{own}/{other}" for other in range(1, size)]):
                store.set(f"{own}/0", "met")
                return dist.PrefixStore(f"team/{own}", store)
        elif store.check([f"leader/{own}"]):
            store.set(f"{(leader := store.get(f'leader/{own}').decode())}/{rank}", "met")
            if store.check([f"{leader}/0"]):
                return dist.PrefixStore(f"team/{leader}", store)
        time.sleep(0.1)
    raise UserError(f"The {size} ranks have not all come after {_MEETING_SECONDS} s. Start every machine's.")


def _packed(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(ord(array.dtype.char), array.tobytes())


def _unpacked(code: int, data: bytes) -> np.ndarray:
    return np.frombuffer(data, chr(code)).copy()
