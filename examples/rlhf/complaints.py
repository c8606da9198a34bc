"""Made-up complaints, replies of mixed quality, and a rule that stands in for the people who would compare them."""

import json
import random
from itertools import product
from pathlib import Path

THINGS = "kettle lamp phone chair jacket clock toaster printer bicycle camera blender mirror guitar tablet heater desk"
UNSEEN_THINGS = "umbrella laptop sofa drill watch"
FAULTS = ["arrived broken", "never came", "is the wrong colour", "has a crack", "is missing a part", "smells odd"]
OPENINGS = ["My {} {}.", "The {} I ordered {}.", "Hello, my new {} {}.", "Your {} {}. What now?"]
FIRST = ["I am sorry about your {}.", "Sorry to hear that.", "We have noted the {}.", "That happens.", "Not our fault."]
SECOND = ["We will send a new one.", "You will get a refund.", "Try again later.", "Read the manual.", "Goodbye."]


def complaints(things: str) -> list[tuple[str, str]]:
    """Returns every complaint about these things, each paired with the thing that it is about."""
    return [
        (opening.format(thing, fault), thing) for opening, thing, fault in product(OPENINGS, things.split(), FAULTS)
    ]


def eval_score(reply: str, thing: str) -> int:
    """Returns a score from 0 to 3: a point each for apologising, naming the thing and making amends."""
    text = reply.lower()
    criteria = ["sorry" in text, thing in text, "refund" in text or "new one" in text]
    return criteria.count(True)


def write_data(folder: Path) -> None:
    """Writes the data for the three stages: chats.jsonl, pairs.jsonl and prompts.jsonl."""
    rng = random.Random(0)
    asked = complaints(THINGS)

    def reply(thing: str) -> str:
        return f"{rng.choice(FIRST).format(thing)} {rng.choice(SECOND)}"

    pairs = []
    for prompt, thing in asked * 2:
        worse, better = sorted([reply(thing), reply(thing)], key=lambda text: eval_score(text, thing))
        if eval_score(better, thing) > eval_score(worse, thing):
            pairs.append({"prompt": prompt, "chosen": better, "rejected": worse})
    files = {
        "chats": [{"prompt": prompt, "completion": reply(thing)} for prompt, thing in asked],
        "pairs": pairs,
        "prompts": [{"prompt": prompt} for prompt, _ in asked],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
