"""`asyncrl rollouts`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger


def rollouts(run: Path) -> Iterator[dict[str, Any]]:
    """Each problem that has met its fate, in the order that they were drawn."""
    with Ledger.open(RunFolder.existing(run).ledger) as ledger:
        for entry in ledger.entries():
            if entry.fate is None:
                continue
            episodes = group.episodes if (group := entry.group) else []
            yield {
                "id": entry.problem.id,
                "env": entry.problem.env,
                "problem": json.loads(entry.problem.row),
                "fate": entry.fate,
                "step": entry.step,
                "rewards": entry.rewards,
                "roles": [episode.role for episode in episodes],
                "text": [episode.text for episode in episodes],
                "truncated": [episode.truncated for episode in episodes],
                "metrics": [episode.metrics for episode in episodes],
                "logs": [episode.logs for episode in episodes],
                "reason": entry.reason,
            }
