"""The recurrent layers that several families share, written for a prefix tree.

Each takes transformers' layer for its weights. The scans are transformers' functions, which use the `fla` and
`mamba_ssm` kernels on a GPU where those are installed. They are imported on first use, which takes a second.

Shape suffixes: Q is the tokens of a forward pass, and H the hidden size.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from asyncrl.models.recurrence import Recurrence


def gated_delta_net(
    layer: Any, recurrence: Recurrence, query_key_value: Tensor, gate: Tensor, strength: Tensor, decay: Tensor
) -> Tensor:
    """Computes a gated DeltaNet from the outputs of its input projections, which have one row for each token."""
    convolved = recurrence.convolve(layer.layer_idx, layer.conv1d, query_key_value)
    query, key, value = ACT2FN[layer.activation](convolved).split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    repeats = layer.num_v_heads // layer.num_k_heads
    query = query.unflatten(1, (layer.num_k_heads, -1)).repeat_interleave(repeats, dim=1)
    key = key.unflatten(1, (layer.num_k_heads, -1)).repeat_interleave(repeats, dim=1)
    value = value.unflatten(1, (layer.num_v_heads, -1))
    log_decay = -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)

    inputs = [query, key, value, log_decay, strength.sigmoid()]
    state_shape = (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    read = recurrence.scan(layer.layer_idx, _delta_rule, inputs, state_shape)
    gated = layer.norm(read.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    output_Q_H: Tensor = layer.out_proj(gated.view(len(gate), -1))
    return output_Q_H


def mamba2(layer: Any, hidden_Q_H: Tensor, recurrence: Recurrence) -> Tensor:
    """Computes a Mamba2 layer. B, C and D are the matrices of its state space model, as the paper names them."""
    gate, unconvolved, step = layer.in_proj(hidden_Q_H).split(
        [layer.intermediate_size, layer.conv_dim, layer.num_heads], 1
    )
    convolved = ACT2FN[layer.activation](recurrence.convolve(layer.layer_idx, layer.conv1d, unconvolved))
    group_size = layer.n_groups * layer.ssm_state_size
    values, b, c = convolved.split([layer.intermediate_size, group_size, group_size], 1)
    step = softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    rate = -layer.A_log.float().exp()

    def scan(state: Tensor, values: Tensor, step: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

        if values.shape[1] == 1:
            return _mamba2_step(state, values[:, 0], step[:, 0], rate, b[:, 0], c[:, 0])
        outputs, state = mamba2_chunk_scan(
            values, step, rate, b, c, chunk_size=layer.chunk_size, initial_states=state, return_final_states=True
        )
        return outputs.float(), state

    values = values.unflatten(1, (layer.num_heads, -1))
    inputs = [values, step, b.unflatten(1, (layer.n_groups, -1)), c.unflatten(1, (layer.n_groups, -1))]
    read = recurrence.scan(layer.layer_idx, scan, inputs, (layer.num_heads, layer.head_dim, layer.ssm_state_size))
    read = read + layer.D[:, None] * values
    gated = layer.norm(read.flatten(1), gate)
    output_Q_H: Tensor = layer.out_proj(gated.to(hidden_Q_H.dtype))
    return output_Q_H


def _delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_next import modeling_qwen3_next as functions

    is_decode_step = query.shape[1] == 1 and not torch.is_grad_enabled()  # fla's recurrent kernel has no backward.
    rule = functions.torch_recurrent_gated_delta_rule if is_decode_step else functions.torch_chunk_gated_delta_rule
    outputs, state = rule(
        query,
        key,
        value,
        g=log_decay,
        beta=strength,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs, state


def _mamba2_step(
    state: Tensor, values: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Advances a batch by one token. The state's axes are the batch, the heads, a head's size and the state's size."""
    heads_per_group = values.shape[1] // b.shape[1]
    b = b.float().repeat_interleave(heads_per_group, dim=1)
    c = c.float().repeat_interleave(heads_per_group, dim=1)
    decay = (step * rate).exp()
    written = (step[:, :, None] * values)[:, :, :, None] * b[:, :, None, :]
    state = decay[:, :, None, None] * state + written
    outputs = (state @ c[:, :, :, None])[:, :, :, 0]
    return outputs[:, None], state
