"""Shows a run's progress: one live line on a terminal, and a plain line for each step anywhere else."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from asyncrl.monitoring.terminal import console, say, uses_json_logs
from asyncrl.runtime.errors import counted

_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_RECENT_STEPS = 5  # The speed is a mean over this many steps, and the trend compares two spans of this length.
_DECIMALS_BY_EXTRA_FIELD = {
    "teacher_kl": 3,
    "lag": 1,
    "accuracy": 2,
    "margin": 2,
}  # These are shown if a step has them.
_DATA_NOTICE_SECONDS = 60


class Progress:
    """Prints steps and evaluations as they finish. The live line is shown while its context is open."""

    def __init__(self, step: int, total_steps: int | None, activity: str = "waiting for the first groups") -> None:
        """`activity` is shown until the first step has finished."""
        self.total = total_steps
        self._lines = deque[Mapping[str, Any]](maxlen=2 * _RECENT_STEPS)
        self._last_data_notice: tuple[int, int] | None = None  # its step, and the number of problems then queued
        self._last_data_notice_at = -math.inf
        self._spinner = Spinner("dots", Text(f"{self._step_label(step)}  {activity}"))
        self._live: Live | None = None
        if console.is_interactive and not uses_json_logs():
            self._live = Live(self._spinner, console=console, refresh_per_second=4)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.update(self._spinner.text)  # The last line stays on the screen, without the spinner.
            self._live.stop()

    def step(self, line: Mapping[str, Any]) -> None:
        """Shows a finished step. `line` is its line of metrics.jsonl."""
        self._lines.append(line)
        is_rl = "lag" in line
        if is_rl:
            headline = self._value_and_trend("reward", decimals=2)
            speed = self._speed_and_time_left("sampled_tokens")
        else:
            headline = self._value_and_trend("loss", decimals=3)
            speed = self._speed_and_time_left("computed_tokens")
        extras = [
            f"{field} {line[field]:.{decimals}f}"
            for field, decimals in _DECIMALS_BY_EXTRA_FIELD.items()
            if line.get(field) is not None
        ]
        text = "  ".join([self._step_label(line["step"]), headline, *extras, *speed])
        if self._live:
            self._spinner.update(text=Text(text))
        else:
            say(text, metrics=line)

    def waiting_for_data(self, queued: int, needed: int) -> None:
        """Says that the run waits for new rows. It does so again only after a change, and at most once a minute."""
        step = self._lines[-1]["step"] if self._lines else 0
        now = time.monotonic()
        has_changed = (step, queued) != self._last_data_notice
        if has_changed and now - self._last_data_notice_at > _DATA_NOTICE_SECONDS:
            self._last_data_notice = (step, queued)
            self._last_data_notice_at = now
            say(f"Waiting for new rows: the next step has {queued} of its {needed} problems.", "dim")

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Prints a finished evaluation: a stage's held-out loss, or an RL run's held-out reward."""
        count = metrics["eval_problems"]
        if "eval_loss" in metrics:
            text = f"Held out at step {step}: {held_out_figures(metrics)} ({count} rows)"
        else:
            reward = "none" if metrics["eval_reward"] is None else f"{metrics['eval_reward']:.3f}"
            failed = f", and {metrics['eval_failed']} that failed" if metrics["eval_failed"] else ""
            text = f"Held-out reward at step {step}: {reward} ({counted(count, 'problem')}{failed})"
            if metrics.get("eval_teacher_kl") is not None:
                text += f", and teacher_kl {metrics['eval_teacher_kl']:.3f}"
        say(text, "bold", metrics={"step": step, **metrics})

    def _step_label(self, step: int) -> str:
        return f"step {step}" if self.total is None else f"step {step}/{self.total}"

    def _value_and_trend(self, field: str, decimals: int) -> str:
        """Formats a field's latest value and its trend, which on the live line is a sparkline."""
        values = [line[field] for line in self._lines if line[field] is not None]
        if not values:
            return f"{field} nan"
        can_draw = self._live is not None and not math.isnan(values[0])
        trend = _sparkline(values) if can_draw else _numeric_trend(values)
        return f"{field} {values[-1]:.{decimals}f} {trend}".strip()

    def _speed_and_time_left(self, tokens_field: str) -> list[str]:
        """Formats the tokens a second and the time left, as far as they are known yet."""
        baseline, *recent = list(self._lines)[-(_RECENT_STEPS + 1) :]
        latest = self._lines[-1]
        seconds = latest["elapsed"] - baseline["elapsed"]
        if not seconds:
            return []
        tokens = sum(line[tokens_field] for line in recent)
        speed = f"{tokens / seconds:,.0f} tokens/s"
        if self.total is None:
            return [speed]
        steps_left = max(0, self.total - latest["step"])
        seconds_left = steps_left * seconds / len(recent)
        return [speed, f"{duration(seconds_left)} left"]


def held_out_figures(metrics: Mapping[str, Any]) -> str:
    """Formats the results of a stage's evaluation, such as `loss 0.412, accuracy 0.810`."""
    figures = []
    for name in ("loss", "accuracy", "margin", "error"):
        value = metrics.get(f"eval_{name}")
        if value is not None:
            figures.append(f"{name} {value:.3f}")
    return ", ".join(figures)


def duration(seconds: float) -> str:
    """Formats a duration as `1m40s`, or from an hour on as `2h05m`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def _sparkline(values: Sequence[float]) -> str:
    low = min(values)
    span = (max(values) - low) or 1
    top_level = len(_SPARKLINE_BARS) - 1
    levels = [round((value - low) / span * top_level) for value in values]
    return "".join(_SPARKLINE_BARS[level] for level in levels)


def _numeric_trend(values: Sequence[float]) -> str:
    """Formats the mean of the last few values minus the mean of the few before them."""
    width = min(_RECENT_STEPS, len(values) // 2)
    if width == 0:
        return ""
    later = values[-width:]
    earlier = values[-2 * width : -width]
    change = (sum(later) - sum(earlier)) / width
    return f"(trend {change:+.2f})"
