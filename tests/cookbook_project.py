"""A folder in which the Cookbook's recipes find a tiny model and tiny data under their names on the hub."""

import json

from benchmarks.harness.tiny import save_model

MODEL = "Qwen/Qwen3-8B"  # The Cookbook chooses a renderer only for the models that Tinker hosts.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TINKER_TELEMETRY": "0"}
# The Cookbook asks Tinker's site for its prices, and has no setting against that. A closed proxy keeps it on loopback.
OFFLINE |= {"https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}


def write_cookbook_project(folder):
    """Fills the folder, and returns the environment variables that keep a recipe within it."""
    save_model(folder / MODEL, max_position_embeddings=1024)
    chats = [
        {"messages": [{"role": "user", "content": f"Say {number}."}, {"role": "assistant", "content": "aaaa"}]}
        for number in range(400)
    ]
    _write_rows(folder / "chats.jsonl", chats)
    _write_rows(folder / "HuggingFaceH4/no_robots/train.jsonl", chats)

    pairs = [
        {"chosen": f"Human: Say {number}. Assistant: aaaa", "rejected": f"Human: Say {number}. Assistant: zzzz"}
        for number in range(1100)
    ]
    for split in ("train", "test"):
        _write_rows(folder / f"Anthropic/hh-rlhf/{split}.jsonl", pairs)

    _write_rows(folder / "openai/gsm8k/train.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}] * 8)
    card = "---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n"
    (folder / "openai/gsm8k/README.md").write_text(card)
    return OFFLINE | {"HF_DATASETS_CACHE": str(folder / "cache")}


def read_metrics(folder):
    """Returns the lines of a recipe's metrics.jsonl."""
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def _write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
