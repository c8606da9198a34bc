"""A tiny random model of every family, saved as the class and in the layout in which the family is published.

Each has what makes its family hard: windows and chunks shorter than a test's sequences, several heads to a key, and
both dense layers and experts. No parameter keeps a neutral initial value, which could hide a fault.
"""

import copy

import torch
import transformers

from benchmarks.harness.tiny import END, SIZES, make_tokenizer

_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 16}
_DEEPSEEK_EXPERTS = {**_EXPERTS, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_QWEN3_5 = {**_DELTA_NET, "rope_parameters": {**_MROPE, "mrope_interleaved": True}}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 30.0}

TEXT_CONFIGS = {
    "qwen3": {"head_dim": 16},
    "gemma3": {**_WINDOWED, "head_dim": 8, "query_pre_attn_scalar": 8},
    "phi3": {"sliding_window": 5},
    "olmo3": _WINDOWED,
    "glm4": {"head_dim": 8},
    "qwen2_moe": _QWEN_EXPERTS,
    "qwen3_moe": {**_EXPERTS, "num_experts": 8, "norm_topk_prob": True},
    "qwen3_next": {**_DELTA_NET, **_QWEN_EXPERTS},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": {**_QWEN3_5, **_QWEN_EXPERTS},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "logits_scaling": 2.0},
    "gpt_oss": {**_WINDOWED, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "gemma4": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 512,
    },
    "gemma4_moe": {
        **_GEMMA4,
        **_WINDOWED,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "llama4": {
        "head_dim": 8,
        "intermediate_size": 24,
        "intermediate_size_mlp": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 6,
        "floor_scale": 4,
        "attn_scale": 0.5,
    },
    "deepseek_v3": {
        **_DEEPSEEK_EXPERTS,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "glm4_moe": {**_DEEPSEEK_EXPERTS, "head_dim": 8, "first_k_dense_replace": 1},
    "nemotron_h": {
        **_DEEPSEEK_EXPERTS,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
}
FAMILIES = list(TEXT_CONFIGS)

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION_CONFIGS = {
    "gemma3": {**_TOWER, "image_size": 16, "patch_size": 1},
    "qwen3_5": {**_QWEN_TOWER, "patch_size": 4, "num_position_embeddings": 16},
    "qwen3_5_moe": {**_QWEN_TOWER, "patch_size": 4, "num_position_embeddings": 16},
    "gemma4": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16},
    "llama4": {
        **_TOWER,
        "intermediate_size": 64,
        "image_size": 8,
        "patch_size": 4,
        "vision_output_dim": 16,
        "projector_input_dim": 16,
        "projector_output_dim": 16,
    },
}


def save_family_model(folder, family, seed=0, tokenizer=None, **changes):
    """Saves a random model of the family, and returns the folder. `changes` override its language model's config."""
    tokenizer = tokenizer or make_tokenizer()
    model_type = "gemma4" if family == "gemma4_moe" else family
    common = {"initializer_range": 0.2, "tie_word_embeddings": False}
    text_config = {
        **common,
        **SIZES,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": END,
        "pad_token_id": END,
        **TEXT_CONFIGS[family],
        **changes,
    }
    settings = text_config
    if model_type in _VISION_CONFIGS:
        settings = {**common, "text_config": text_config, "vision_config": _VISION_CONFIGS[model_type]}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))  # A config changes its arguments.

    torch.manual_seed(seed)
    is_vision_model = model_type in _VISION_CONFIGS
    loader = transformers.AutoModelForImageTextToText if is_vision_model else transformers.AutoModelForCausalLM
    model = loader.from_config(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.std() == 0:
                tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def published_model(folder, dtype=torch.float32):
    """Loads a model as the class that its config names, with transformers' plainest code."""
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model_class = getattr(transformers, architecture)
    return model_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
