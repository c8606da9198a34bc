"""Gemma 4, dense or with experts. Its layers differ in head size, and the last ones may reuse earlier keys."""

from typing import Any

from torch import Tensor

from asyncrl.models.family import Experts, ModelFamily, SGLangLora


def _router_weights(router: Any, probs_T_E: Tensor, experts_T_K: Tensor) -> Tensor:
    chosen_T_K = probs_T_E.gather(1, experts_T_K)
    scales_T_K: Tensor = router.per_expert_scale[experts_T_K]
    return scales_T_K * chosen_T_K / chosen_T_K.sum(1, keepdim=True)


FAMILY = ModelFamily(
    experts=Experts(router="router", weights=_router_weights),
    # These only feed the per-layer embeddings in.
    frozen=("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"),
    sglang=SGLangLora(is_supported=False),  # With LoRA on it fails to start, because it cannot size any layer.
)
