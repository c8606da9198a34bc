"""Saves a Llama with random weights and a byte-level tokenizer, and reports the machine that it was built on."""

import platform
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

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
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def save_tokenizer(folder: Path) -> None:
    pieces = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)


def main(folder: Path, size: str) -> None:
    if DEVICE.type != "cuda" and size != "tiny":
        sys.exit(f"torch {torch.__version__} sees no GPU. Only `tiny` runs without one.")
    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(**SIZES[size], max_position_embeddings=16384, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    device_name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "a CPU"
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, transformers, peft))
    print(
        f"{model.num_parameters():,} parameters on {device_name}, with Python {platform.python_version()}, {versions}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
