"""The loaded base model, split into a body and a head so that logits are computed only where they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncrl.models import cpu_half_weights
from asyncrl.models.cpu_half_weights import HalfLinear
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import decoder_of, layout_of
from asyncrl.models.mixture import Mixture
from asyncrl.models.routing import Routing
from asyncrl.models.vision import ImageInputs, VisionEncoder
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import return_freed_memory


def language_model(model: Any, files: ModelFiles) -> Any:
    """Returns the model without its output layer or its vision tower."""
    if files.images.is_supported or model.base_model is model:  # Llama 4 names a base model that it does not have.
        return decoder_of(model)
    return model.base_model


class BaseModel:
    """The base model, frozen and with dropout off.

    `place` moves the loaded model to the device in a way of its own, such as by sharding it. A model that never
    `takes_adapter` may stay quantised.
    """

    def __init__(
        self,
        files: ModelFiles,
        dtype: str,
        device: torch.device,
        place: Callable[[Any], None] | None = None,
        takes_adapter: bool = True,
    ) -> None:
        if device.type == "cuda":  # cuDNN's attention makes a plan for each new shape, and nearly all of ours are new.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._takes_adapter = takes_adapter
        self.vocab_size = files.vocab_size
        self.family = files.family
        self.layout = layout_of(files)
        self.uses_trees = False
        """Whether `enable_trees` has switched the model to prefix trees."""
        self._config = files.config.get_text_config()
        multiplier = getattr(self._config, "logit_scale", None) or 1
        divisor = getattr(self._config, "logits_scaling", None) or 1
        self._logit_scale = multiplier / divisor
        self._logit_cap = getattr(self._config, "final_logit_softcapping", None)

        may_stay_half = device.type == "cpu" and dtype == "float32" and place is None
        model = self._load_with_half_weights(files) if may_stay_half else None
        if model is None:
            model = self._load(files, self.dtype)
        self.model: Any = model.eval().requires_grad_(False)
        self.body: Any = language_model(model, files)
        self._output_layer = self.model.get_output_embeddings()
        self.hidden_size: int = self._output_layer.in_features
        self.mixture = Mixture(model, self.body, self.layout, self.family.experts)
        if place is None:
            model.to(device)
        self.mixture.enable_fast_paths(self.hidden_size, self.agree)
        if place is not None:
            place(model)
        self.vision = VisionEncoder(model.base_model, self.body, files.images, self.dtype, device)
        self._require_same_logits(files)

    def hidden(
        self, tokens_B_T: Tensor, images: ImageInputs | None = None, routing: Routing | None = None, **inputs: Any
    ) -> Tensor:
        """Runs the body, and returns its last hidden states. `inputs` are passed on to transformers."""
        if routing and self.mixture.replays_routes:
            inputs["routing"] = routing
        if images:
            inputs |= self.vision.inputs(tokens_B_T, images, inputs.get("position_ids"))
        else:
            inputs["input_ids"] = tokens_B_T
        hidden_B_T_H: Tensor = self.body(use_cache=False, **inputs).last_hidden_state
        return hidden_B_T_H

    def head(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits, after the scaling or capping that some families add."""
        logits: Tensor = self._output_layer(hidden).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    def logit_grads(self, tokens_N: Tensor, logits_N: Tensor) -> Tensor:
        """Returns the gradient of each token's logit, whose value is given, with respect to the hidden state."""
        layer = self._output_layer
        weight_V_H = layer.stored if isinstance(layer, HalfLinear) else layer.weight
        grads_N_H: Tensor = weight_V_H[tokens_N].float() * self._logit_scale
        if self._logit_cap:
            grads_N_H = grads_N_H * (1 - (logits_N[:, None] / self._logit_cap) ** 2)
        return grads_N_H

    def pack_for_sampling(self) -> None:
        """Lays out 16-bit matrices for faster sampling on a CPU. After this, no gradient flows through them."""
        for layer in (*self.body.modules(), self._output_layer):
            if isinstance(layer, HalfLinear):
                layer.pack()
        return_freed_memory()

    @contextmanager
    def gradient_checkpointing(self) -> Iterator[None]:
        """Makes a forward pass keep only each layer's input. The backward pass then computes the layer again.

        transformers does this itself only in training mode, which would switch dropout on.
        """
        layers = [layer for layer in self.body.modules() if isinstance(layer, transformers.GradientCheckpointingLayer)]
        forwards = [layer.forward for layer in layers]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in zip(layers, forwards, strict=True):
                layer.forward = forward

    def trial_tokens(self, count: int) -> Tensor:
        """Returns arbitrary but fixed tokens, on which a fast path is compared with the model's own forward pass."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(min(self.vocab_size, 1000), (count,), generator=generator).to(self.device)

    def agree(self, ours: Tensor, theirs: Tensor) -> bool:
        """Returns whether two results differ by no more than the dtype's rounding."""
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        difference = ours.float() - theirs.float()
        return bool(difference.norm() <= tolerance * theirs.float().norm())

    def _load(self, files: ModelFiles, dtype: torch.dtype) -> Any:
        has_soft_cap = getattr(self._config, "attn_logit_softcapping", None)  # The fused attention has no soft cap.
        return files.load(dtype, self._takes_adapter, attn_implementation="eager" if has_soft_cap else None)

    def _load_with_half_weights(self, files: ModelFiles) -> Any | None:
        """Loads a float32 model whose matrices stay in 16 bits. Returns None if that would change its results."""
        stored_dtype = cpu_half_weights.stored_dtype(files.weights_folder)
        if stored_dtype is None:
            return None
        model = self._load(files, stored_dtype)
        return model if cpu_half_weights.compute_in_float32(model) else None

    @torch.no_grad()
    def _require_same_logits(self, files: ModelFiles) -> None:
        """Refuses a model for which `head` after `hidden` is not its own forward pass."""
        tokens_1_T = self.trial_tokens(8)[None]
        expected = self.model(input_ids=tokens_1_T, use_cache=False).logits
        if not self.agree(self.head(self.hidden(tokens_1_T)), expected):
            raise UserError(f'Model "{files.name}" computes its logits in a way that asyncrl cannot reproduce.')
