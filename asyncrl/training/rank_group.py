"""The process group of one learner's ranks: its collectives, and messages between rank 0 and the others.

Messages are msgpack, so nothing is pickled.
"""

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

_RENDEZVOUS_SECONDS = 3600
_POLL_SECONDS = 0.1
_FOREVER = timedelta(days=3650)


class RankGroup:
    """One rank's connection to the others. Constructing it blocks until all ranks have joined.

    Rank 0 sends requests, and the others reply. They wait for the next request without a time limit, although a
    connection that closes still ends that wait. Every other wait times out after `timeout_seconds`.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout_seconds: float) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.request_lock = threading.Lock()
        """Rank 0 holds this from sending a request until it has every reply."""
        self._timeout = timedelta(seconds=timeout_seconds)

        self.set_thread_device()
        backend = "nccl" if device.type == "cuda" else "gloo"
        fresh_store = rendezvous(store, rank, size)
        dist.init_process_group(backend, store=fresh_store, rank=rank, world_size=size, timeout=self._timeout)
        self._requests = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._replies = dist.new_group(backend="gloo", timeout=self._timeout)

    def set_thread_device(self) -> None:
        """Makes this rank's GPU the current one. CUDA keeps that setting for each thread separately."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def send(self, rank: int, message: Any) -> None:
        """Sends plain data and numpy arrays to a rank."""
        group = self._requests if self.rank == 0 else self._replies
        data = bytearray(msgpack.packb(message, default=_encode_array))
        length = torch.tensor([len(data)])
        payload = torch.frombuffer(data, dtype=torch.uint8)
        for tensor in (length, payload):
            if work := dist.isend(tensor, rank, group):
                work.wait(self._timeout)

    def receive(self, rank: int) -> Any:
        """Returns the next message from a rank."""
        group = self._replies if self.rank == 0 else self._requests
        length = torch.zeros(1, dtype=torch.long)
        dist.recv(length, rank, group)
        payload = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(payload, rank, group)
        return msgpack.unpackb(payload.numpy(), ext_hook=_decode_array)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over all ranks in place, and returns it."""
        dist.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, value: int) -> int:
        """Returns the largest of the ranks' values."""
        tensor = torch.tensor([value], device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def close(self) -> None:
        if self.device.type == "cpu":  # NCCL would wait for ranks that have already exited.
            dist.destroy_process_group()


def rendezvous(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Waits for all ranks, and returns a part of the store that no earlier process has written to.

    torchrun's store outlives the ranks, and each machine counts its restarts separately, so the ranks have to agree on
    a new prefix. Each rank publishes a random token. Rank 0 answers each token with its own, which is the prefix.
    Each of the others confirms that prefix, and rank 0 confirms it last.
    """
    token = secrets.token_hex(8)
    deadline = time.monotonic() + _RENDEZVOUS_SECONDS
    store.set(f"rank/{rank}", token)
    while time.monotonic() < deadline:
        prefix = _offer_prefix(store, token, size) if rank == 0 else _accept_prefix(store, token, rank)
        if prefix:
            return dist.PrefixStore(f"team/{prefix}", store)
        time.sleep(_POLL_SECONDS)
    raise UserError(f"Not all {size} ranks have joined after {_RENDEZVOUS_SECONDS} s. Start them on every machine.")


def _offer_prefix(store: dist.Store, prefix: str, size: int) -> str | None:
    """Makes one round of rank 0's side of the rendezvous. Returns the prefix once all other ranks have confirmed it."""
    for rank in range(1, size):
        if store.check([f"rank/{rank}"]):
            token = store.get(f"rank/{rank}").decode()
            store.set(f"leader/{token}", prefix)
    if not store.check([f"{prefix}/{rank}" for rank in range(1, size)]):
        return None
    store.set(f"{prefix}/0", "met")
    return prefix


def _accept_prefix(store: dist.Store, token: str, rank: int) -> str | None:
    """Makes one round of another rank's side of the rendezvous. Returns the prefix once rank 0 has confirmed it."""
    if not store.check([f"leader/{token}"]):
        return None
    prefix = store.get(f"leader/{token}").decode()
    store.set(f"{prefix}/{rank}", "met")
    return prefix if store.check([f"{prefix}/0"]) else None


def _encode_array(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(ord(array.dtype.char), msgpack.packb([array.shape, array.tobytes()]))


def _decode_array(dtype_code: int, data: bytes) -> np.ndarray:
    shape, raw = msgpack.unpackb(data)
    return np.frombuffer(raw, chr(dtype_code)).reshape(shape).copy()
