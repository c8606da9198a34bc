"""The models that the server offers, by the names that clients may use."""

from asyncrl.config.schema import Lora
from asyncrl.config.tinker import TinkerServerConfig
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles, resolve_model_name
from asyncrl.runtime.errors import UserError, shortened


class Models:
    """One model to train, and any teachers to sample from."""

    def __init__(self, config: TinkerServerConfig) -> None:
        limits = config.tinker
        self.files = ModelFiles(resolve_model_name(config.model), None, config.image_args)
        self.name = limits.names[0] if limits.names else config.model
        """The trained model's name, for a client that has not given one."""
        self.widest_lora = Lora(rank=limits.max_rank, targets=limits.targets)
        try:
            self._targets = AdapterSpec(self.files, self.widest_lora).targets
        except UserError as error:
            raise UserError(str(error).replace("lora.targets", "tinker.targets")) from None
        self.by_name = {name: ModelFiles(resolve_model_name(name)) for name in limits.teachers}
        self.by_name |= dict.fromkeys([*limits.names, config.model, self.files.name], self.files)

    def to_sample(self, name: str) -> ModelFiles:
        if name not in self.by_name:
            raise UserError(
                f'This server has "{self.name}", and not "{shortened(name, 300)}". Ask for that, or start the server '
                "with this model: as MODEL to train it, or in tinker.teachers to sample from it."
            )
        return self.by_name[name]

    def require_trainable(self, name: str) -> None:
        if self.to_sample(name) is not self.files:
            raise UserError(f'"{name}" is a teacher here, and can have no adapter. Name "{self.name}".')

    def require_fitting(self, lora: Lora) -> None:
        """Refuses an adapter that is larger than the trainer and the engine were started for."""
        spec = AdapterSpec(self.files, lora)
        rank = max([lora.rank, *(adapter.rank for adapter in spec.experts)])
        if rank > self.widest_lora.rank:
            raise UserError(f"The rank is {rank}, and tinker.max_rank is {self.widest_lora.rank}. Change either.")
        if others := set(spec.targets) - set(self._targets):
            raise UserError(f'The adapter is on "{min(others)}" too. Start the server with that in tinker.targets.')
