"""What a step costs, and what it may not do on the event loop that answers heartbeats."""

import threading
from collections import defaultdict

from asyncrl.algorithms import advantages
from asyncrl.envs.sources import Source
from asyncrl.store import entry
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer


def watch(monkeypatch, owner, name, threads):
    """Notes the thread of every call."""
    original = getattr(owner, name)

    def watched(*arguments, **keywords):
        threads.append(threading.current_thread())
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, watched)


async def test_no_sqlite_decompression_or_row_reading_runs_on_the_event_loop(project, monkeypatch):
    threads = defaultdict(list)
    async with project.learner(project.with_eval, "steps=6", "learner.checkpoint_every=2") as learner:
        for name, member in list(vars(Ledger).items()):
            if callable(member) and not name.startswith("__"):
                watch(monkeypatch, Ledger, name, threads["ledger"])
        watch(monkeypatch, entry, "from_store", threads["decompression"])
        watch(monkeypatch, Source, "row_json", threads["rows"])
        learner.add_worker()
        await learner.finished
    for job, used in threads.items():
        assert used, job
        assert threading.main_thread() not in used, job


async def test_each_step_takes_one_snapshot_and_each_group_gets_its_advantages_once(project, monkeypatch):
    snapshots = []
    computed = []
    watch(monkeypatch, Trainer, "snapshot", snapshots)
    watch(monkeypatch, advantages, "advantages", computed)

    await project.train("steps=5", "dtype=bfloat16", "eval.every=1", project.with_eval)

    assert len(snapshots) == 5 + 2  # the reference and the first version come before any step
    assert len(computed) == 5 * 2
