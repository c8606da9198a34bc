"""Llama 4: a mixture of experts with chunked attention.

transformers runs every token through every expert, and weights an expert's input instead of its output. The three
classes here put that behind the usual interface, so that `ExpertsLayer` can compute only the chosen experts.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4 import modeling_llama4 as llama4

from asyncrl.models.family import Experts, ModelFamily, SGLangLora


def _router_weights(router: Any, logits_T_E: Tensor, experts_T_K: Tensor) -> Tensor:
    return logits_T_E.gather(1, experts_T_K).float().sigmoid().to(logits_T_E.dtype)


class _Router(llama4.Llama4Router):  # type: ignore[misc]
    def forward(self, hidden_T_H: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits_T_E = torch.nn.functional.linear(hidden_T_H, self.weight)
        experts_T_K = logits_T_E.topk(self.top_k).indices
        return logits_T_E, _router_weights(self, logits_T_E, experts_T_K), experts_T_K


class _Experts(llama4.Llama4TextExperts):  # type: ignore[misc]
    has_gate = True
    weights_inputs = True

    def forward(self, hidden_T_H: Tensor, experts_T_K: Tensor, weights_T_K: Tensor) -> Tensor:
        weights_T_E = weights_T_K.new_zeros(len(hidden_T_H), self.num_experts).scatter(1, experts_T_K, weights_T_K)
        inputs_E_T_H = hidden_T_H * weights_T_E.T[:, :, None]
        outputs: Tensor = super().forward(inputs_E_T_H.contiguous())
        return outputs.view_as(inputs_E_T_H).sum(0)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        gated: Tensor = self.act_fn(gate) * up
        return gated


class _Block(llama4.Llama4TextMoe):  # type: ignore[misc]
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden_T_H = hidden.flatten(0, -2)
        logits_T_E, weights_T_K, experts_T_K = self.router(hidden_T_H)
        return self.shared_expert(hidden_T_H) + self.experts(hidden_T_H, experts_T_K, weights_T_K), logits_T_E


def _standardize(block: Any) -> None:
    block.__class__ = _Block
    block.router.__class__ = _Router
    block.experts.__class__ = _Experts


def _query_scale(layer: Any, positions_Q: Tensor) -> Tensor | None:
    """Returns the factor by which a layer without rotary embeddings sharpens its attention at far positions."""
    if layer.use_rope or not layer.attn_temperature_tuning:
        return None
    periods_Q = (positions_Q + 1) // layer.floor_scale
    scale_Q: Tensor = 1 + layer.attn_scale * periods_Q.float().log1p()
    return scale_Q


def _even_rows_first(config: Any, name: str, b_O_R: Tensor) -> dict[str, Tensor]:
    """Orders each head's rows as SGLang orders those of the base weights, for its own kind of rotary embedding."""
    if name not in ("q_proj", "k_proj"):
        return {name: b_O_R}
    pairs = b_O_R.unflatten(0, (-1, config.head_dim // 2, 2))
    return {name: pairs.transpose(1, 2).flatten(0, 2)}


FAMILY = ModelFamily(
    experts=Experts(router="router", weights=_router_weights, is_transposed=True, standardize=_standardize),
    query_scale=_query_scale,
    sglang=SGLangLora(
        lacks=("experts", "gate_proj", "up_proj", "down_proj"),
        text_class_lacks=("q_proj", "k_proj", "v_proj"),
        arrange_outputs=_even_rows_first,
    ),
)
