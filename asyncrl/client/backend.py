"""The models behind the clients. `ServiceClient` and the Tinker server both train and sample on a `Backend`."""

import secrets
import threading
from weakref import WeakValueDictionary

import torch

from asyncrl.client.adapter_trainer import AdapterTrainer
from asyncrl.client.engines import Engines
from asyncrl.client.shared_trainer import SharedTrainer
from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.training.backend import MultiAdapterBackend
from asyncrl.training.budget import is_sharded
from asyncrl.training.distributed import DistributedTrainer
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.trainer import Trainer

_SEEDS = 1 << 63


class Backend:
    """Holds one trainer for each base model, which all of that model's adapters share, and the engines."""

    def __init__(
        self, learner: Learner, dtype: str, device: torch.device, engines: Engines, rank_group: RankGroup | None
    ) -> None:
        self.engines = engines
        self._learner = learner
        self._dtype = dtype
        self._device = device
        self._rank_group = rank_group
        # A model is freed with its last adapter, unless it is the one that the other ranks hold too.
        self._trainers = WeakValueDictionary[tuple[ModelFiles, frozenset[str]], SharedTrainer]()
        self.distributed_trainer: SharedTrainer | None = None
        self._opening = threading.Lock()

    def new_adapter(self, files: ModelFiles, lora: Lora, seed: int | None) -> AdapterTrainer:
        """Returns the trainer of a new adapter. It loads the model if need be."""
        seed = secrets.randbelow(_SEEDS) if seed is None else seed % _SEEDS
        return AdapterTrainer(self.shared_trainer(files, lora), files, lora, seed)

    def shared_trainer(self, files: ModelFiles, lora: Lora) -> SharedTrainer:
        """Returns a trainer of this model that has LoRA layers for all the default targets, and for those of `lora`."""
        spec = AdapterSpec(files, lora)
        with self._opening:
            for (its_files, targets), trainer in self._trainers.items():
                if its_files is files and targets.issuperset(spec.targets):
                    return trainer
            if self.distributed_trainer:
                raise UserError(
                    "With several ranks, all training clients share the first one's model and its adapted layers. "
                    "Train this one in another process, or remove learner.ranks."
                )
            targets = frozenset([*spec.default_targets, *spec.targets])
            widest = lora.model_copy(update={"targets": sorted(targets)})
            trainer = SharedTrainer(self._open_trainer(files, widest), self._rank_group)
            self._trainers[files, targets] = trainer
            if self._rank_group:
                self.distributed_trainer = trainer
            return trainer

    def _open_trainer(self, files: ModelFiles, lora: Lora) -> MultiAdapterBackend:
        pack_tokens = self._learner.pack_tokens
        if self._rank_group is None:
            return Trainer(files, lora, self._dtype, self._device, 0, pack_tokens)
        sharded = is_sharded(self._learner, self._rank_group.size, files, lora, self._dtype, self._device)
        return DistributedTrainer(self._rank_group, files, lora, self._dtype, 0, pack_tokens, (), sharded)
