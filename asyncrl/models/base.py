"""The loaded base model, split into a body and a head so that logits are computed only where they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncrl.models import cpu_half_weights
from asyncrl.models.cpu_half_weights import HalfLinear
from asyncrl.models.fast_paths import FastPath, FastPaths
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import decoder_of, layout_of
from asyncrl.models.mixture import Mixture
from asyncrl.models.routing import Routing
from asyncrl.models.vision import ImageInputs, VisionEncoder
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import limit_cpu_kernel_caches


def language_model(model: Any, files: ModelFiles) -> Any:
    """Returns the model without its output layer or its vision tower."""
    if files.images.is_supported or model.base_model is model:  # Llama 4 names a base model that it does not have.
        return decoder_of(model)
    return model.base_model


class LogitForm(NamedTuple):
    """The scaling and capping that some families apply to what the output layer gives."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "LogitForm":
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def logits(self, outputs: Tensor) -> Tensor:
        """Returns the float32 logits of the output layer's outputs."""
        logits = outputs.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits

    def backward(self, logit_grads: Tensor, logits: Tensor) -> Tensor:
        """Turns gradients with respect to the logits into gradients with respect to the output layer's outputs."""
        grads = logit_grads if self.scale == 1 else logit_grads * self.scale
        return grads * (1 - (logits / self.cap) ** 2) if self.cap else grads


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
        limit_cpu_kernel_caches()
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._takes_adapter = takes_adapter
        self.vocab_size = files.vocab_size
        self.family = files.family
        self.layout = layout_of(files)
        self.fast_paths = FastPaths()
        self.logit_form = LogitForm.of(files.config.get_text_config())

        may_stay_half = device.type == "cpu" and dtype == "float32" and place is None
        model = self._load_with_half_weights(files) if may_stay_half else None
        if model is None:
            model = self._load(files, self.dtype)
        self.model: Any = model.eval().requires_grad_(False)
        self.body: Any = language_model(model, files)
        self.layers: list[Any] = [
            module for module in self.body.modules() if isinstance(module, transformers.GradientCheckpointingLayer)
        ]
        """The decoder layers, in order."""
        self.output_layer: Any = self.model.get_output_embeddings()
        self.hidden_size: int = self.output_layer.in_features
        self.mixture = Mixture(model, self.body, self.layout, self.family.experts)
        if place is None:
            model.to(device)
        self.mixture.enable_fast_paths(self.fast_paths, self.hidden_size, self.agree)
        if place is not None:
            place(model)
        self.vision = VisionEncoder(model.base_model, self.body, files.images, self.dtype, device)
        self._require_same_logits(files)

    @property
    def uses_trees(self) -> bool:
        """Whether `enable_trees` has switched the model to prefix trees."""
        return FastPath.PREFIX_TREES in self.fast_paths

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
        """Returns float32 logits."""
        return self.logit_form.logits(self.output_layer(hidden))

    def output_embeddings(self, tokens_N: Tensor) -> Tensor:
        """Returns each token's row of the output layer, in float32."""
        layer = self.output_layer
        weight_V_H: Tensor = layer.stored if isinstance(layer, HalfLinear) else layer.weight
        return weight_V_H[tokens_N].float()

    @contextmanager
    def gradient_checkpointing(self, layer_count: int) -> Iterator[None]:
        """Makes this many of the first layers keep only their input. The backward pass then computes them again.

        transformers does this itself only in training mode, which would switch dropout on.
        """
        layers = self.layers[:layer_count]
        forwards = [layer.forward for layer in layers]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        try:
            yield
        finally:
            for layer, forward in zip(layers, forwards, strict=True):
                layer.forward = forward

    def trial_tokens(self, count: int) -> Tensor:
        """Returns arbitrary but fixed tokens, on which a fast path is compared with the model's own forward pass."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(min(self.vocab_size, 1000), (count,), generator=generator).to(self.device)

    def agree(self, ours: Tensor, theirs: Tensor, slack: float = 1) -> bool:
        """Returns whether two results differ by no more than `slack` times the dtype's rounding."""
        tolerance = slack * (1e-3 if self.dtype == torch.float32 else 0.1)
        difference = ours.float() - theirs.float()
        return bool(difference.norm() <= tolerance * theirs.float().norm())

    def agree_rather(self, ours: Tensor, right: Tensor, wrong: Tensor) -> bool:
        """Is `agree` for a fault that may be smaller than bfloat16's tolerance. `wrong` is what that fault gives."""
        is_nearer = (ours.float() - right.float()).norm() <= (ours.float() - wrong.float()).norm()
        return self.agree(ours, right) and bool(is_nearer)

    def _load(self, files: ModelFiles, dtype: torch.dtype) -> Any:
        attention = "eager" if self.layout.has_soft_cap else None  # transformers' fused attention has no soft cap.
        return files.load(dtype, self._takes_adapter, attn_implementation=attention)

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
