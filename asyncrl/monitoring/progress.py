"""A run as it goes: a live line on a terminal, and a plain line a step anywhere else."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from asyncrl.monitoring.terminal import console, is_json, say

_BARS = "▁▂▃▄▅▆▇█"
_RECENT = 5
_BESIDE = {"lag": 1, "accuracy": 2, "margin": 2}


class Progress:
    def __init__(self, step: int, total_steps: int | None, doing: str = "waiting for the first groups") -> None:
        self.total = total_steps
        self._lines = deque[Mapping[str, Any]](maxlen=2 * _RECENT)
        self._last_wait = (-1, 0), -math.inf
        self._spinner = Spinner("dots", Text(f"{self._count(step)}  {doing}"))
        is_live = console.is_interactive and not is_json()
        self._live = Live(self._spinner, console=console, refresh_per_second=4) if is_live else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.update(self._spinner.text)
            self._live.stop()

    def step(self, line: Mapping[str, Any]) -> None:
        self._lines.append(line)
        is_rl = "lag" in line
        shown, counted = ("reward", "sampled_tokens") if is_rl else ("loss", "computed_tokens")
        values = [each[shown] for each in self._lines if each[shown] is not None] or [math.nan]
        trend = _sparkline(values) if self._live and not math.isnan(values[0]) else _change(values)
        parts = [self._count(line["step"]), f"{shown} {values[-1]:.{2 if is_rl else 3}f} {trend}".strip()]
        parts += [f"{name} {line[name]:.{digits}f}" for name, digits in _BESIDE.items() if line.get(name) is not None]
        recent = list(self._lines)[-_RECENT - 1 :]
        if seconds := recent[-1]["elapsed"] - recent[0]["elapsed"]:
            parts.append(f"{sum(each[counted] for each in recent[1:]) / seconds:,.0f} tokens/s")
            if self.total is not None:
                parts.append(f"{duration(max(0, self.total - line['step']) * seconds / (len(recent) - 1))} left")
        if self._live:
            self._spinner.update(text=Text("  ".join(parts)))
        else:
            say("  ".join(parts), metrics=line)

    def waiting_for_data(self, queued: int, needed: int) -> None:
        """Said again only when there is news, and at most once a minute."""
        state, now = (self._lines[-1]["step"] if self._lines else 0, queued), time.monotonic()
        if state != self._last_wait[0] and now - self._last_wait[1] > 60:
            self._last_wait = state, now
            say(f"Waiting for new rows: the next step has {queued} of its {needed} problems.", "dim")

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        if "eval_loss" in metrics:
            text = f"Held out at step {step}: {held_out_figures(metrics)} ({metrics['eval_problems']} rows)"
            return say(text, "bold", metrics={"step": step, **metrics})
        reward = "none" if metrics["eval_reward"] is None else f"{metrics['eval_reward']:.3f}"
        failed = f", and {metrics['eval_failed']} that failed" if metrics["eval_failed"] else ""
        say(
            f"Held-out reward at step {step}: {reward} ({metrics['eval_problems']} problems{failed})",
            "bold",
            metrics={"step": step, **metrics},
        )

    def _count(self, step: int) -> str:
        return f"step {step}" if self.total is None else f"step {step}/{self.total}"


def held_out_figures(metrics: Mapping[str, Any]) -> str:
    names = "loss", "accuracy", "margin", "error"
    return ", ".join(f"{name} {value:.3f}" for name in names if (value := metrics.get(f"eval_{name}")) is not None)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def _sparkline(values: Sequence[float]) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)


def _change(values: Sequence[float]) -> str:
    """The mean of the last few steps, less that of the few before."""
    width = min(_RECENT, len(values) // 2)
    return f"(trend {(sum(values[-width:]) - sum(values[-2 * width : -width])) / width:+.2f})" if width else ""
