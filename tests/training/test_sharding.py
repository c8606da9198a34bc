"""How often a sharded layer is gathered. FSDP goes through the same steps in a group of one rank."""

import pytest
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from asyncrl.models.compiler import may_compile
from asyncrl.training import trainer as trainer_module
from asyncrl.training.rank_group import RankGroup
from benchmarks.harness.tiny import make_trainer
from tests.training.compiling import compile_on_the_cpu
from tests.training.test_compiled_kernels import assert_same_step, group


@pytest.fixture
def sharded_trainer(files, device, monkeypatch):
    """A function that returns a sharded trainer, in which this many bytes of layers may stay gathered."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rank_group = RankGroup(dist.HashStore(), 0, 1, device, 10)

    def make(gathered_bytes):
        monkeypatch.setattr(trainer_module, "gathered_bytes", lambda *arguments: gathered_bytes)
        return make_trainer(files, device=device, rank_group=rank_group, sharded=True)

    yield make
    dist.destroy_process_group()


@pytest.mark.parametrize(("gathered_bytes", "gathers_of_a_layer"), [(0, 2), (10**9, 1)])
def test_layer_that_fits_is_gathered_once_for_both_passes(
    files, sharded_trainer, monkeypatch, gathered_bytes, gathers_of_a_layer
):
    trainer = sharded_trainer(gathered_bytes)
    assert_same_step(trainer, make_trainer(files), group(8, [3]))
    gathered = []
    to_unsharded = FSDPParamGroup._to_unsharded
    monkeypatch.setattr(FSDPParamGroup, "_to_unsharded", lambda layer: gathered.append(layer) or to_unsharded(layer))
    assert_same_step(trainer, make_trainer(files), group(10, [5, 4]))
    assert len(gathered) == gathers_of_a_layer * files.config.num_hidden_layers


@pytest.mark.system
def test_sharded_layers_can_be_compiled(files, sharded_trainer, device, monkeypatch):
    plain = make_trainer(files)
    if device.type == "cpu":
        compile_on_the_cpu(monkeypatch, "aot_eager")
    else:
        monkeypatch.setattr(trainer_module, "may_compile", may_compile)
    assert assert_same_step(sharded_trainer(0), plain, group(100, [90, 80, 70])).failed_fast_paths == 0
