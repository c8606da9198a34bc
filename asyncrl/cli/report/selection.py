"""Chooses which of a run's stored groups the report shows, since a long run has more than fit on a page."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.store.ledger import Kept


def filter_groups(kept: Sequence[Kept], steps: str | None, env: str | None) -> list[Kept]:
    """Returns the groups that match `--steps` and `--env`. Raises if the run keeps groups and none matches."""
    envs = {group.env for group in kept}
    if env is not None and env not in envs:
        hint = suggestion(env, envs) if envs else ""
        raise UserError(f'No group of "{env}" is kept. {hint}')

    wanted_steps = range(sys.maxsize) if steps is None else _parse_steps(steps)
    matching = [group for group in kept if group.step in wanted_steps]
    if env is not None:
        matching = [group for group in matching if group.env == env]
    if kept and not matching:
        kept_steps = [group.step for group in kept]
        raise UserError(f"No such group is kept. Those that are have steps {min(kept_steps)} to {max(kept_steps)}.")
    return matching


def in_stratified_order(groups: Sequence[Kept]) -> Iterator[Kept]:
    """Yields the groups so that the first few already cover each environment, its failures, and the whole run."""
    strata: dict[tuple[str, bool], list[Kept]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.step, reverse=True):
        strata[group.env, group.has_failed].append(group)
    orders = [_coarse_to_fine(stratum) for stratum in strata.values()]
    for one_from_each in zip_longest(*orders):
        yield from (group for group in one_from_each if group is not None)


def _parse_steps(steps: str) -> range:
    """Returns the steps that a text such as "100-200" or "7" names, with both ends included."""
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?", steps):
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise UserError(f'--steps is "{steps}". Write it as 100-200, or as one step.')


def _coarse_to_fine(groups: Sequence[Kept]) -> list[Kept]:
    """Returns the two ends of the list first, and then its middle, its quarters, its eighths and so on."""

    def priority(index: int) -> tuple[bool, str]:
        is_interior = 0 < index < len(groups) - 1
        reversed_bits = f"{index:032b}"[::-1]  # These sort 0 to 7 as 0, 4, 2, 6, 1, 5, 3, 7.
        return is_interior, reversed_bits

    indices = sorted(range(len(groups)), key=priority)
    return [groups[index] for index in indices]
