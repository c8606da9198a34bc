"""What a finished run prints."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from asyncrl.monitoring.progress import duration, held_out_figures
from asyncrl.monitoring.terminal import say
from asyncrl.types import Fate


def print_summary(
    folder: Path,
    steps: Iterable[Mapping[str, Any]],
    evaluations: Mapping[int, Mapping[str, Any] | None],
    fates: Mapping[Fate, int],
    best: Mapping[str, Any] | None,
    example: tuple[str | None, str] | None,
) -> None:
    """`example` is a prompt, if it is plain text, and the model's reply."""
    lines = [(line["step"], line["elapsed"], line["reward"]) for line in steps]
    scored = {step: each for step, each in evaluations.items() if each and each["eval_reward"] is not None}
    alike = [step for step, each in scored.items() if each["eval_test"] == scored[max(scored)]["eval_test"]]
    held_out = [scored[step]["eval_reward"] for step in alike]
    run = _typed(folder)
    prompt, reply = example or (None, None)
    step, elapsed, _ = lines[-1] if lines else (0, 0, None)

    say(f"\nFinished at step {step}, after {duration(elapsed)} of training.", "bold green")
    if len(held_out) > 1:
        first = f"at step {alike[0]}" if alike[0] else "before"
        say(f"  Held-out reward  {held_out[0]:.3f} {first}, {held_out[-1]:.3f} after")
    if best and held_out and best["eval_reward"] > held_out[-1]:
        say(f"  Best held-out    {best['eval_reward']:.3f} at step {best['step']}, kept in {run}/best")
    if failed := max((each["eval_failed"] for each in evaluations.values() if each), default=0):
        say(f"  warning: {failed} held-out problems failed in an evaluation, and are left out of its reward.", "yellow")
    if lines:
        say(f"  Training reward  {lines[0][2]:.3f} in the first step, {lines[-1][2]:.3f} in the last")
    say("  Problems         " + ", ".join(f"{fates.get(fate, 0)} {fate}" for fate in get_args(Fate)))
    if not fates.get("trained"):
        say("  warning: no group's rewards differed, so nothing was learnt. Check the reward.", "yellow")
    if prompt is not None:
        say(f"  A prompt         {_excerpt(prompt)}")
    if reply is not None:
        say(f"  A reply          {_excerpt(reply)}")
    question = prompt if prompt and len(prompt) <= 60 and prompt.isprintable() else "YOUR PROMPT"
    say(f"\nThe adapter, a PEFT folder, is {run}/adapter. Next:")
    say(f"  asyncrl sample {run} {shlex.quote(question)}")
    say(f"  asyncrl report {run}")
    say("To train on, run the same command with more steps or epochs.")


def print_stage_summary(
    folder: Path,
    stage: str,
    steps: Iterable[Mapping[str, Any]],
    evaluations: Mapping[int, Mapping[str, Any] | None],
    best: Mapping[str, Any] | None,
    skipped: int,
) -> None:
    run, lines = _typed(folder), [(line["step"], line["elapsed"], line["skipped_updates"]) for line in steps]
    step, elapsed, _ = lines[-1] if lines else (0, 0, 0)
    say(f"\nFinished at step {step}, after {duration(elapsed)} of training.", "bold green")
    if last := evaluations.get(step):
        if (first := evaluations.get(0)) and first["eval_test"] == last["eval_test"]:
            say(f"  Held out before  {held_out_figures(first)}")
        say(f"  Held out after   {held_out_figures(last)}")
        if best and best["step"] != step:
            say(f"  Lowest loss      {best['eval_loss']:.3f} at step {best['step']}, kept in {run}/best")
    for count, what in ((skipped, "rows were skipped"), (sum(line[2] for line in lines), "updates were not finite")):
        if count:
            say(f"  warning: {count} {what}, as said above.", "yellow")
    say(f"\nThe adapter, a PEFT folder, is {run}/adapter. Next:")
    if stage == "reward-model":
        say(f"  asyncrl grade judged REPLIES.jsonl judge.classifier={run}")
    else:
        say(f"  asyncrl sample {run} 'YOUR PROMPT'")
        say(f"  Another stage starts from it with adapter={run}")


def _typed(folder: Path) -> str:
    return shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 200 else f"{text[:200]}..."
