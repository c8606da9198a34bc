"""A loaded model in two halves, body and head, so that logits are computed only where they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncrl.config.services import Placed
from asyncrl.models import cpu_half_weights
from asyncrl.models.files import ModelFiles
from asyncrl.models.vision import Seen, VisionEncoder
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import return_freed_memory


def pick_device(settings: Placed) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not settings.gpus and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus, count = settings.gpus or [0], torch.cuda.device_count()
    if max(gpus) >= count:
        raise UserError(f'There is no GPU {max(gpus)} here: torch sees {count}. Set device = "auto", and mend gpus.')
    return torch.device("cuda", gpus[0])


def claim_device(settings: Placed) -> torch.device:
    """Also holds this process to its share of the GPU's memory."""
    device = pick_device(settings)
    if device.type == "cuda" and settings.memory_fraction:
        torch.cuda.set_per_process_memory_fraction(settings.memory_fraction, device)
    return device


def pick_dtype(setting: str, device: torch.device) -> str:
    """Most CPUs only emulate bfloat16, several times slower than float32."""
    if setting != "auto":
        return setting
    return "bfloat16" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else "float32"


def language_model(model: Any, files: ModelFiles) -> Any:
    """Without its head, or a vision tower."""
    return model.get_decoder() if files.images.sees else model.base_model


class BaseModel:
    """The base model, frozen and with dropout off."""

    def __init__(
        self, files: ModelFiles, dtype: str, device: torch.device, place: Callable[[Any], None] | None = None
    ) -> None:
        """`place` takes the loaded model to the device in a way of its own."""
        self.device = device
        if device.type == "cuda":  # cuDNN's attention makes a plan for each new shape, and nearly all of ours are new
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.vocab_size = files.vocab_size
        self._config = files.config.get_text_config()
        config = self._config
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        may_narrow = (device.type, dtype, place) == ("cpu", "float32", None)
        stored = cpu_half_weights.stored_dtype(files.weights_folder) if may_narrow else None
        if not (stored and cpu_half_weights.widen(model := self._load(files, stored))):
            model = self._load(files, self.dtype)
        self.model: Any = model.eval().requires_grad_(False)
        place(model) if place else model.to(device)
        self.body: Any = language_model(model, files)
        self.vision = VisionEncoder(model.base_model, self.body, files.images, self.dtype, device)
        self._unembed = self.model.get_output_embeddings()
        with torch.no_grad():
            tokens = self.trial_tokens(8)[None]
            whole = self.model(input_ids=tokens, use_cache=False).logits
            self.width = (hidden := self.hidden(tokens)).shape[-1]
            if not self.agree(self.head(hidden), whole):
                raise UserError(f'Model "{files.name}" computes its logits in a way that asyncrl cannot reproduce.')

    def _load(self, files: ModelFiles, dtype: torch.dtype) -> Any:
        softcapped = getattr(self._config, "attn_logit_softcapping", None)  # which the fused attention lacks
        model, report = files.loader.from_pretrained(
            files.weights_folder,
            dtype=dtype,
            attn_implementation="eager" if softcapped else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f'Model "{files.name}" has no weights for {missing[0]}. Is it a causal language model?')
        return model

    def pack_for_sampling(self) -> None:
        for layer in (*self.body.modules(), self._unembed):
            if isinstance(layer, cpu_half_weights.NarrowLinear):
                layer.pack()
        return_freed_memory()

    def hidden(self, tokens_B_T: Tensor, seen: Seen | None = None, **inputs: Any) -> Tensor:
        inputs |= (
            self.vision.inputs(tokens_B_T, seen, inputs.get("position_ids")) if seen else {"input_ids": tokens_B_T}
        )
        hidden_B_T_H: Tensor = self.body(use_cache=False, **inputs).last_hidden_state
        return hidden_B_T_H

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """A forward pass in here keeps only each layer's input, and its backward pass computes the layer again.

        transformers does this itself only in training mode, which would switch dropout on.
        """
        layers = [layer for layer in self.body.modules() if isinstance(layer, transformers.GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def head(self, hidden: Tensor) -> Tensor:
        """Float32 logits, after the scaling or capping that some families add."""
        logits: Tensor = self._unembed(hidden).float()
        if self._scale != 1:
            logits = logits * self._scale
        if self._cap:
            logits = torch.tanh(logits / self._cap) * self._cap
        return logits

    def logit_slopes(self, tokens_N: Tensor, logits_N: Tensor) -> Tensor:
        """The derivative of each token's logit, which has the given value, by the hidden state."""
        matrix = (
            self._unembed.stored if isinstance(self._unembed, cpu_half_weights.NarrowLinear) else self._unembed.weight
        )
        slopes_N_H: Tensor = matrix[tokens_N].float() * self._scale
        return slopes_N_H * (1 - (logits_N[:, None] / self._cap) ** 2) if self._cap else slopes_N_H

    @cached_property
    def windows(self) -> list[int | None] | None:
        """Each layer's sliding window, if it has one. None for a model that mixes tokens in any other way."""
        window = getattr(self._config, "sliding_window", None) or None
        kinds = getattr(self._config, "layer_types", None)
        # Recurrent layers come with a short convolution, also in families that list no layer types.
        convolves = any(isinstance(layer, torch.nn.Conv1d) for layer in self.model.get_decoder().modules())
        if convolves or not self.body.is_backend_compatible():
            return None
        if kinds is None:
            return [window] * self._config.num_hidden_layers
        if not set(kinds) <= {"full_attention", "sliding_attention"}:
            return None
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def trial_tokens(self, count: int) -> Tensor:
        """Arbitrary but fixed tokens, on which a fast path is compared with the model's own forward pass."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(min(self.vocab_size, 1000), (count,), generator=generator).to(self.device)

    def agree(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether two results differ by no more than the dtype's rounding."""
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())
