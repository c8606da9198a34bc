"""Forming a learner's team: under torchrun, or of processes that rank 0 starts on its own machine.

Those meet through a file and on loopback. torchrun's meeting point listens on every address, and takes no key.
"""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

import torch
import torch.distributed as dist

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Training
from asyncrl.config.services import Learner
from asyncrl.models.base import claim_device
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say, start_logging
from asyncrl.runtime.errors import UserError, first_cause, first_line
from asyncrl.runtime.heap import reuse_freed_memory
from asyncrl.runtime.process import CRASHED, ending, is_under_torchrun
from asyncrl.training.budget import is_sharded
from asyncrl.training.distributed import DistributedTrainer, serve_requests, stop_other_ranks
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Attribute

log = logging.getLogger("asyncrl.session.ranks")  # also when this is the program

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_LEAVING_SECONDS = 2


def own_device(settings: Learner, local_rank: int | None = None) -> torch.device:
    if local_rank is None:
        local_rank = int(os.environ["LOCAL_RANK"]) if is_under_torchrun() else 0
    if settings.gpus and local_rank >= len(settings.gpus):
        raise UserError(f"learner.gpus has none for this machine's rank {local_rank}. Remove it.")
    is_cuda = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    gpus = settings.gpus[local_rank : local_rank + 1] or [local_rank] * is_cuda
    return claim_device(settings.model_copy(update={"gpus": gpus}))


def open_trainer(
    config: Training,
    files: ModelFiles,
    device: torch.device,
    team: RankGroup | None,
    attributes: Sequence[Attribute] = (),
) -> Trainer:
    lora, dtype, settings = config.lora, config.dtype, config.learner
    if team is None:
        return Trainer(files, lora, dtype, device, config.seed, settings.pack_tokens, attributes)
    sharded = is_sharded(settings, team.size, files, lora, dtype, device)
    log.info("%d ranks, %s.", team.size, "which divide the model's layers" if sharded else "each with the whole model")
    return DistributedTrainer(team, files, lora, dtype, config.seed, settings.pack_tokens, attributes, sharded)


def follow_under_torchrun(settings: Learner) -> int:
    return _follow(_join_torchrun(settings))


@asynccontextmanager
async def leading(settings: Learner, stop: asyncio.Event) -> AsyncIterator[RankGroup | None]:
    """As rank 0. If another rank is lost this process crashes, to be started again from its checkpoint.

    Only a run that has finished dismisses the others. Otherwise they fail, so that their torchrun starts them again.
    """
    if not is_under_torchrun() and settings.ranks == 1:
        yield None
        return
    with ExitStack() as stack:
        if is_under_torchrun():
            team = await asyncio.to_thread(_join_torchrun, settings)
        else:
            joining = _start_others(settings, stack), 0, settings.ranks, own_device(settings), settings.health_timeout
            team = await asyncio.to_thread(RankGroup, *joining)
        try:
            yield team
        except Exception as error:
            if team.request_lock.locked() and _is_of_the_link(cause := first_cause(error)):
                await asyncio.sleep(_LEAVING_SECONDS)  # a rank may be about to say why
                say(f"Rank 0 has lost the others: {first_line(cause)}", level="error")
                os._exit(CRASHED)
            raise
        if not stop.is_set():
            stop_other_ranks(team)
            team.close()


def _is_of_the_link(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(name in str(error).lower() for name in ("gloo", "nccl"))


def _join_torchrun(settings: Learner) -> RankGroup:
    store, rank, size = next(dist.rendezvous("env://"))
    return RankGroup(dist.PrefixStore("asyncrl", store), rank, size, own_device(settings), settings.health_timeout)


def _start_others(settings: Learner, stack: ExitStack) -> dist.Store:
    is_over = threading.Event()

    def watch(rank: int, process: subprocess.Popen[bytes]) -> None:
        if (status := process.wait()) and not is_over.is_set():
            say(f"Rank {rank} {ending(status)}.", level="error")
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1 if status == 1 else CRASHED)

    own_device(settings, settings.ranks - 1)  # which says so if there are too few GPUs
    os.environ.update(_LOOPBACK | dict(os.environ))
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncrl-ranks-"))
    meeting = f"{folder}/store"
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for rank in range(1, settings.ranks):
        command = [sys.executable, "-P", "-m", __name__, meeting, str(rank), settings.model_dump_json()]
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
        threading.Thread(target=watch, args=[rank, process], daemon=True).start()
    stack.callback(is_over.set)
    return dist.FileStore(meeting, settings.ranks)


def _follow(team: RankGroup) -> int:
    try:
        serve_requests(team, LOSSES)
    except UserError as error:
        say(f"Rank {team.rank}: {error}", level="error")
        return 1
    except RuntimeError as error:
        if not _is_of_the_link(error):
            raise
        log.warning("Rank %d has lost the others: %s", team.rank, first_line(error))
        return CRASHED
    return 0


def _main(meeting: str, rank: int, settings: Learner) -> None:
    def end_with_rank_0() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_rank_0, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # rank 0 has a step to end first
        signal.signal(number, signal.SIG_IGN)
    start_logging()
    reuse_freed_memory()
    store, device = dist.FileStore(meeting, settings.ranks), own_device(settings, rank)
    try:
        os._exit(_follow(RankGroup(store, rank, settings.ranks, device, settings.health_timeout)))
    except Exception:
        traceback.print_exc()
        os._exit(CRASHED)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), Learner.model_validate_json(sys.argv[3]))
