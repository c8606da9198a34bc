"""`asyncrl init`: a small project that works as it is."""

import json
import random
from pathlib import Path

from asyncrl.config.loading import RECIPES
from asyncrl.runtime.errors import UserError


def create_project(folder: Path) -> list[str]:
    """Gives the names of the files that it wrote. It overwrites none."""
    numbers = random.Random(0).sample(range(100, 1000), 450)
    rows = [json.dumps({"prompt": f"What number comes after {n}?", "answer": n + 1}) + "\n" for n in numbers]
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
