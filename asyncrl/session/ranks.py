"""Starts or joins a learner's ranks, and opens the trainer that suits their number.

Either torchrun starts every rank, or rank 0 starts the others on its own machine, as `python -m` of this module.
Ranks that rank 0 starts find each other through a file, and communicate over loopback. torchrun's rendezvous, in
contrast, listens on every address and asks for no key.
"""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

import torch
import torch.distributed as dist

from asyncrl.algorithms.cql import CQL
from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Training
from asyncrl.config.services import Learner
from asyncrl.models.device import claim_device
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say, start_logging
from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import UserError, first_cause, first_line
from asyncrl.runtime.heap import reuse_freed_memory
from asyncrl.runtime.process import CRASHED, ending, is_under_torchrun, watch_parent
from asyncrl.training.backend import TrainerBackend
from asyncrl.training.budget import is_sharded
from asyncrl.training.distributed import DistributedTrainer, serve_requests, stop_other_ranks
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Attribute

_MODULE = "asyncrl.session.ranks"  # In a rank's own process, `__name__` is "__main__".
_USER_ERROR = 1  # The exit status after a `UserError`, which a restart would not cure.
_ERROR_GRACE_SECONDS = 2

log = logging.getLogger(_MODULE)


def rank_device(settings: Learner, local_rank: int | None = None) -> torch.device:
    """Returns the device of a rank on this machine, by default of this process, and applies its memory limit."""
    if local_rank is None:
        local_rank = int(os.environ["LOCAL_RANK"]) if is_under_torchrun() else 0
    if settings.gpus:
        if local_rank >= len(settings.gpus):
            raise UserError(f"learner.gpus has none for this machine's rank {local_rank}. Remove it.")
        gpus = [settings.gpus[local_rank]]
    elif settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        gpus = [local_rank]
    else:
        gpus = []
    return claim_device(settings.model_copy(update={"gpus": gpus}))


def open_trainer(
    config: Training,
    files: ModelFiles,
    device: torch.device,
    rank_group: RankGroup | None,
    attributes: Sequence[Attribute] = (),
) -> TrainerBackend:
    """Loads the model and returns its trainer, which is distributed if there is a `rank_group`."""
    pack_tokens = config.learner.pack_tokens
    if rank_group is None:
        return Trainer(files, config.lora, config.dtype, device, config.seed, pack_tokens, attributes)
    sharded = is_sharded(config.learner, rank_group.size, files, config.lora, config.dtype, device)
    placement = "which divide the model's layers" if sharded else "each with the whole model"
    log.info("%d ranks, %s.", rank_group.size, placement)
    return DistributedTrainer(
        rank_group, files, config.lora, config.dtype, config.seed, pack_tokens, attributes, sharded
    )


@asynccontextmanager
async def as_rank_zero(settings: Learner, stop: asyncio.Event) -> AsyncIterator[RankGroup | None]:
    """Makes this process rank 0 for the duration of the block. It yields the group, or None for a single rank.

    If another rank is lost, this process exits as crashed, so that it is restarted from its checkpoint. Only a run that
    has finished tells the others to stop. In any other case they fail, so that their torchrun restarts them.
    """
    if not is_under_torchrun() and settings.ranks == 1:
        yield None
        return
    with ExitStack() as cleanup:
        if is_under_torchrun():
            rank_group = await asyncio.to_thread(_join_torchrun, settings)
        else:
            store = _start_local_ranks(settings, cleanup)
            device = rank_device(settings)
            rank_group = await asyncio.to_thread(RankGroup, store, 0, settings.ranks, device, settings.health_timeout)
        try:
            yield rank_group
        except Exception as error:
            cause = first_cause(error)
            if rank_group.request_lock.locked() and _is_communication_error(cause):
                await asyncio.sleep(_ERROR_GRACE_SECONDS)  # The lost rank may be about to print the real reason.
                say(f"Rank 0 has lost the others: {first_line(cause)}", level="error")
                os._exit(CRASHED)
            raise
        if not stop.is_set():
            stop_other_ranks(rank_group)
            rank_group.close()


@contextmanager
def local_ranks(settings: Learner) -> Iterator[RankGroup]:
    """Makes the user's own program rank 0 of `learner.ranks` on this machine, for the duration of the block."""
    if dist.is_initialized():
        raise UserError("This process has a group of ranks already. Close its ServiceClient, or remove learner.ranks.")
    with ExitStack() as cleanup:
        store = _start_local_ranks(settings, cleanup)
        rank_group = RankGroup(store, 0, settings.ranks, rank_device(settings, 0), settings.health_timeout)
        yield rank_group
        if not rank_group.request_lock.locked():
            stop_other_ranks(rank_group)
        rank_group.close()


def serve_under_torchrun(settings: Learner) -> int:
    """Runs this process as one of torchrun's ranks other than 0, and returns its exit status."""
    return _serve_rank_0(_join_torchrun(settings))


def _join_torchrun(settings: Learner) -> RankGroup:
    torchrun_store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("asyncrl", torchrun_store)
    return RankGroup(store, rank, size, rank_device(settings), settings.health_timeout)


def _start_local_ranks(settings: Learner, cleanup: ExitStack) -> dist.Store:
    """Starts every rank but 0 as a child process, which `cleanup` stops. Returns the store for their rendezvous."""
    rank_device(settings, settings.ranks - 1)  # This raises if the machine has too few GPUs.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="asyncrl-ranks-"))
    store_path = f"{folder}/store"
    shutting_down = threading.Event()

    def exit_if_rank_fails(rank: int, child: ChildProcess) -> None:
        status = child.wait()
        if status == 0 or shutting_down.is_set():
            return
        say(f"Rank {rank} {ending(status)}.", level="error")
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(_USER_ERROR if status == _USER_ERROR else CRASHED)

    for rank in range(1, settings.ranks):
        command = [sys.executable, "-P", "-m", _MODULE, store_path, str(rank), settings.model_dump_json()]
        child = cleanup.enter_context(ChildProcess(command, env=environment))
        cleanup.callback(shutting_down.set)  # Callbacks run in reverse, so this one runs before the child is stopped.
        threading.Thread(target=exit_if_rank_fails, args=[rank, child], daemon=True).start()
    return dist.FileStore(store_path, settings.ranks)


def _serve_rank_0(rank_group: RankGroup) -> int:
    """Serves rank 0's requests until the run ends, and returns this rank's exit status."""
    try:
        serve_requests(rank_group, {**LOSSES, CQL.name: CQL})
    except UserError as error:
        say(f"Rank {rank_group.rank}: {error}", level="error")
        return _USER_ERROR
    except RuntimeError as error:
        if not _is_communication_error(error):
            raise
        log.warning("Rank %d has lost the others: %s", rank_group.rank, first_line(error))
        return CRASHED
    return 0


def _is_communication_error(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, RuntimeError) and ("gloo" in message or "nccl" in message)


def _run_local_rank(store_path: str, rank: int, settings: Learner) -> None:
    """Runs this process as a rank that `_start_local_ranks` started. It never returns."""
    watch_parent(lambda: os._exit(0))
    # A signal to the whole process group must not end this rank: rank 0 still needs it to finish the step.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    start_logging()
    reuse_freed_memory()
    store = dist.FileStore(store_path, settings.ranks)
    device = rank_device(settings, rank)
    try:
        rank_group = RankGroup(store, rank, settings.ranks, device, settings.health_timeout)
        status = _serve_rank_0(rank_group)
    except Exception:
        traceback.print_exc()
        status = CRASHED
    os._exit(status)


if __name__ == "__main__":
    _run_local_rank(sys.argv[1], int(sys.argv[2]), Learner.model_validate_json(sys.argv[3]))
