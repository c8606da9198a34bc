"""The shapes of published models, without their weights, and pretend GPUs of real sizes."""

from types import SimpleNamespace

import torch
import transformers

from benchmarks.harness.tiny import make_tokenizer

# What torch reports for an RTX 4090, an L40S and an H100.
GPU_BYTES = {24: 24_111 << 20, 48: 45_589 << 20, 80: 81_110 << 20}

SHAPES = {
    "1.5B": {  # Qwen2.5-1.5B
        "model_type": "qwen2",
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "8B": {  # Qwen3-8B
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "hybrid": {  # The layers of Qwen3-Next, with few experts.
        "model_type": "qwen3_next",
        "num_hidden_layers": 24,
        "num_experts": 16,
    },
}


def save_shape(folder, name):
    """Saves a model's config and a tokenizer, and returns the folder."""
    config = transformers.AutoConfig.for_model(**SHAPES[name], vocab_size=151936, max_position_embeddings=32768)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def pretend_gpus(monkeypatch, *gpu_bytes):
    """Makes torch describe GPUs of these sizes. Nothing can be computed on them."""
    fractions = {}

    def index(device):
        return getattr(device, "index", device)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(gpu_bytes),
        "get_device_capability": lambda device: (9, 0),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=gpu_bytes[index(device)]),
        "set_per_process_memory_fraction": lambda fraction, device: fractions.update({index(device): fraction}),
        "get_per_process_memory_fraction": lambda device: fractions.get(index(device), 1.0),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
