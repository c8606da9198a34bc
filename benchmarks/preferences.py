"""Measures a reward model and DPO on held-out prompts, beside the rule "the longer reply wins".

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
TIE = 0  # PandaLM's vote for neither response


def pandalm_pairs(file: Path) -> list[dict]:
    """Returns the pairs in which at least two of the three annotators prefer the same of two different texts."""
    pairs = []
    for row in json.loads(file.read_text()):
        votes = Counter(row[f"annotator{n}"] for n in (1, 2, 3))
        winner, count = votes.most_common(1)[0]
        if winner == TIE or count < 2:
            continue
        chosen = str(row[f"response{winner}"]).strip()
        rejected = str(row[f"response{3 - winner}"]).strip()
        if chosen and rejected and chosen != rejected:
            prompt = f"{row['instruction']}\n\n{row['input']}".strip()
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


def pandalm(file: Path) -> tuple[list[dict], list[dict]]:
    """Returns the training rows and the held-out pairs.

    A training prompt's pairs become one ranking, by each reply's share of wins, so that a reply is computed once.
    """
    pairs = pandalm_pairs(file)
    prompts = sorted({pair["prompt"] for pair in pairs})
    held_out = set(random.Random(0).sample(prompts, len(prompts) // 4))
    outcomes = defaultdict(lambda: defaultdict(list))  # by prompt and reply: 1 for each win, 0 for each loss
    for pair in pairs:
        if pair["prompt"] not in held_out:
            outcomes[pair["prompt"]][pair["chosen"]].append(1)
            outcomes[pair["prompt"]][pair["rejected"]].append(0)
    train = []
    for prompt, by_reply in outcomes.items():
        scores = [fmean(results) for results in by_reply.values()]
        train.append({"prompt": prompt, "responses": list(by_reply), "scores": scores})
    return train, [pair for pair in pairs if pair["prompt"] in held_out]


def sums() -> tuple[list[dict], list[dict]]:
    """Returns training pairs and held-out pairs of a right and a wrong sum.

    The wrong one is another of the set's sums with as many digits, so neither its length nor its value gives it away.
    """
    rng = random.Random(0)
    terms = rng.sample([(a, b) for a in range(10, 100) for b in range(a, 100)], 1000)
    totals = [a + b for a, b in terms]
    rows = []
    for a, b in terms:
        right = a + b
        wrong = rng.choice([total for total in totals if total != right and len(str(total)) == len(str(right))])
        question = f"{a} + {b}"
        rows.append(
            {"prompt": f"What is {question}?", "chosen": f"{question} = {right}", "rejected": f"{question} = {wrong}"}
        )
    return rows[200:], rows[:200]


def score_by_length(pair: dict) -> float:
    """Returns the credit that "the longer reply wins" earns on a pair."""
    if len(pair["chosen"]) == len(pair["rejected"]):
        return 0.5
    return 1.0 if len(pair["chosen"]) > len(pair["rejected"]) else 0.0


def main(source: str, *overrides: str) -> None:
    train, test = sums() if source == "sums" else pandalm(Path(source))
    folder = Path(tempfile.mkdtemp(prefix="preferences-"))
    (folder / "config.toml").write_text(CONFIG)
    for name, rows in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    results = []
    for stage in ("reward-model", "dpo"):
        run = asyncrl.start_run(folder / "config.toml", f"run_dir={folder / stage}", *overrides, stage=stage)
        run.result()
        last = run.metrics()[-1]
        results.append(f"{stage}: {last['eval_accuracy']:.1%} of {last['eval_problems']} pairs")
    results.append(f"The longer wins: {fmean(map(score_by_length, test)):.1%} of {len(test)}")
    print("\n".join(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
