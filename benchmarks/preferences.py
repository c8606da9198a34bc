"""A reward model and DPO on held-out prompts, beside "the longer reply wins".

python -m benchmarks.preferences sums|PANDALM.json [key=value ...]
"""

import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import asyncrl

CONFIG = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
data = "train.jsonl"
eval_data = "test.jsonl"
batch_size = 8
max_length = 512
lora.rank = 16
optimizer = { learning_rate = 2e-4, schedule = "linear" }
eval.every = 0
"""


def pandalm_pairs(file: Path) -> list[dict]:
    """Those in which two of its three annotators prefer the same of two different texts."""
    pairs = []
    for row in json.loads(file.read_text()):
        winner, votes = Counter(row[f"annotator{n}"] for n in (1, 2, 3)).most_common(1)[0]
        texts = [str(row[f"response{n}"]).strip() for n in (winner, 3 - winner)] if winner and votes > 1 else []
        if len(set(texts) - {""}) == 2:
            prompt = f"{row['instruction']}\n\n{row['input']}".strip()
            pairs.append({"prompt": prompt, "chosen": texts[0], "rejected": texts[1]})
    return pairs


def pandalm(file: Path) -> tuple[list[dict], list[dict]]:
    """A training prompt's pairs become one ranking, by each reply's share of wins, so that a reply is computed once."""
    pairs = pandalm_pairs(file)
    prompts = sorted({pair["prompt"] for pair in pairs})
    held_out, results = set(random.Random(0).sample(prompts, len(prompts) // 4)), defaultdict(lambda: defaultdict(list))
    for pair in pairs:
        for side in ("chosen", "rejected") * (pair["prompt"] not in held_out):
            results[pair["prompt"]][pair[side]].append(side == "chosen")
    train = [
        {"prompt": p, "responses": list(wins), "scores": list(map(fmean, wins.values()))} for p, wins in results.items()
    ]
    return train, [pair for pair in pairs if pair["prompt"] in held_out]


def sums() -> tuple[list[dict], list[dict]]:
    """The wrong reply is another of the set's sums with as many digits, so neither length nor number tells."""
    chance = random.Random(0)
    terms = chance.sample([(a, b) for a in range(10, 100) for b in range(a, 100)], 1000)
    rows = []
    for a, b in terms:
        wrong = chance.choice([c + d for c, d in terms if c + d != a + b and (c + d > 99) == (a + b > 99)])
        rows.append(
            {"prompt": f"What is {a} + {b}?", "chosen": f"{a} + {b} = {a + b}", "rejected": f"{a} + {b} = {wrong}"}
        )
    return rows[200:], rows[:200]


if __name__ == "__main__":
    train, test = sums() if sys.argv[1] == "sums" else pandalm(Path(sys.argv[1]))
    (config := Path(tempfile.mkdtemp(prefix="preferences-"), "config.toml")).write_text(CONFIG)
    for name, rows in (("train", train), ("test", test)):
        config.with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    results = []
    for stage in ("reward-model", "dpo"):
        run = asyncrl.start_run(config, f"run_dir={config.with_name(stage)}", *sys.argv[2:], stage=stage)
        run.result()
        results.append("{stage}: {eval_accuracy:.1%} of {eval_problems} pairs".format(stage=stage, **run.metrics()[-1]))
    leads = [len(pair["chosen"]) - len(pair["rejected"]) for pair in test]
    print(
        *results,
        f"The longer wins: {fmean((lead > 0) + (lead == 0) / 2 for lead in leads):.1%} of {len(test)}",
        sep="\n",
    )
