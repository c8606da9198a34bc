"""`asyncrl init`: a small project that works as it is."""

import json
import random
from pathlib import Path

from asyncrl.config.loading import RECIPES
from asyncrl.errors import UserError


def create_project(folder: Path) -> list[str]:
    """Gives the names of the files that it wrote. It overwrites none."""
    pairs = [(a, b) for a in range(10, 60) for b in range(10, a)]
    shuffler = random.Random(0)
    shuffler.shuffle(pairs)
    rows = [
        json.dumps({"prompt": "Which is larger, {} or {}?".format(*shuffler.sample(pair, 2)), "answer": max(pair)})
        + "\n"
        for pair in pairs[:450]
    ]
    files = {name: (RECIPES / "starter" / name).read_text() for name in ("config.toml", "reward.py")}
    files |= {"train.jsonl": "".join(rows[:400]), "test.jsonl": "".join(rows[400:])}
    if taken := [name for name in files if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Name another folder.") from None
    return list(files)
