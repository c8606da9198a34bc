"""The usual ways in which a router weights the experts that a token is sent to. Each is a `RouterWeights`.

Shape suffixes: T is the tokens, E all experts, and K the experts of one token.
"""

from typing import Any

from torch import Tensor


def softmax_over_chosen(router: Any, logits_T_E: Tensor, experts_T_K: Tensor) -> Tensor:
    """Returns weights that sum to 1."""
    return logits_T_E.gather(1, experts_T_K).float().softmax(1)


def softmax_over_all(router: Any, logits_T_E: Tensor, experts_T_K: Tensor) -> Tensor:
    """Returns each expert's probability among all experts, unless the model's config has them normalised."""
    if router.norm_topk_prob:
        return softmax_over_chosen(router, logits_T_E, experts_T_K)
    return logits_T_E.float().softmax(1).gather(1, experts_T_K)


def scaled_sigmoid(router: Any, logits_T_E: Tensor, experts_T_K: Tensor) -> Tensor:
    """Returns DeepSeek-V3's weights. Its load-balancing bias affects only which experts are chosen."""
    weights_T_K = logits_T_E.gather(1, experts_T_K).float().sigmoid()
    if router.norm_topk_prob:
        weights_T_K = weights_T_K / (weights_T_K.sum(1, keepdim=True) + 1e-20)
    return weights_T_K * float(router.routed_scaling_factor)
