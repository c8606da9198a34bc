"""Saves a Llama with random weights and a byte-level tokenizer, and reports the machine that it was built on."""

import platform
import sys
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.harness.tiny import END, make_tokenizer

SIZES = {
    "1b": {  # Llama 3.2 1B
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": True,
    },
    "8b": {  # Llama 3.1 8B
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
    },
    "tiny": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 300,
    },
}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def main(folder: Path, size: str) -> None:
    if DEVICE.type != "cuda" and size != "tiny":
        sys.exit(f"torch {torch.__version__} sees no GPU. Only `tiny` runs without one.")
    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(**SIZES[size], max_position_embeddings=16384, bos_token_id=0, eos_token_id=END)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    device_name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "a CPU"
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, transformers, peft))
    print(
        f"{model.num_parameters():,} parameters on {device_name}, with Python {platform.python_version()}, {versions}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
