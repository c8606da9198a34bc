"""One adapter's part of a trainer: its parameters, their gradients and its optimizer."""

from dataclasses import dataclass, field

import torch

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.weights.adapter import Adapter


@dataclass
class TrainedAdapter:
    """All that a trainer holds for one adapter. The base model holds nothing of it, so several can share that."""

    spec: AdapterSpec
    parameters: dict[str, torch.nn.Parameter]
    """The float32 parameters, under the names that a PEFT folder gives them."""
    peft_config: str
    optimizer: torch.optim.Optimizer = field(init=False)
    target_network: Adapter | None = None
    has_nonfinite_loss: bool = False
    """Whether any loss since the last step was not finite."""

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.parameters.values(), fused=True)
