"""The forms in which `asyncrl eval` writes its results: text for people, and a record for each sample."""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.cli.evaluate.sampling import Sample
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import counted


def sample_record(adapter: str, sample: Sample) -> dict[str, Any]:
    """Returns the fields of a sample's line in the `--output` file."""
    if isinstance(sample.outcome, Group):
        episodes = sample.outcome.episodes
        reason = None
    else:
        episodes = []
        reason = sample.outcome.reason
    return {
        "adapter": adapter,
        "env": sample.env,
        "index": sample.index,
        "sample": sample.number,
        "problem": sample.row,
        "rewards": [episode.reward for episode in episodes],
        "text": [episode.text for episode in episodes],
        "messages": sample.outcome.unfold_messages() if isinstance(sample.outcome, Group) else [],
        "truncated": [episode.truncated for episode in episodes],
        "reason": reason,
    }


def text_lines(reports: Mapping[str, Any]) -> Iterator[str]:
    """Yields the lines that show each environment's report, which is what `--json` prints under "envs"."""
    for env, report in reports.items():
        samples = "1 sample" if report["samples"] == 1 else f"{report['samples']} samples"
        yield f"env.{env}: {samples} a problem, at temperature {report['temperature']:g}"
        for result in report["results"]:
            yield from _result_lines(result)
        if comparison := report["comparison"]:
            yield _comparison_line(comparison)


def _result_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"  {result['adapter']}"
    if result["reward"]:
        pass_rates = [f"pass@{k} {rate:.3f}" for k, rate in result["pass_at"].items()]
        figures = [f"{result['reply_tokens']:.1f} tokens a reply", f"{result['truncated']:.0%} cut"]
        figures += [f"{name} {value:.3g}" for name, value in result["metrics"].items()]
        yield f"    reward {_with_interval(result['reward'], '.3f')} on {counted(result['problems'], 'problem')}"
        yield "    " + "  ".join(pass_rates)
        yield "    " + ", ".join(figures)
    if result["failed"]:
        yield f"    warning: {result['failed']} samples failed, and are left out. The first:"
        yield f"    {result['first_failure']}"


def _comparison_line(comparison: Mapping[str, Any]) -> str:
    difference = _with_interval(comparison["difference"], "+.3f")
    counts = "better on {better} of the problems, worse on {worse}, equal on {equal}".format_map(comparison)
    return f"  Difference {difference}, p = {comparison['p_value']:.2g}: {counts}"


def _with_interval(estimate: Mapping[str, Any], number_format: str) -> str:
    mean = f"{estimate['mean']:{number_format}}"
    if estimate["low"] is None:
        return mean
    return f"{mean} (95% interval {estimate['low']:{number_format}} to {estimate['high']:{number_format}})"
