"""Means over groups, under the names that metrics.jsonl gives them."""

from collections import Counter, defaultdict

from asyncrl.protocol.group import Group


class MetricAccumulator:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts = Counter[str]()

    def add(self, name: str, value: float, weight: int = 1) -> None:
        self._sums[name] += value * weight
        self._counts[name] += weight

    def add_group(self, env: str, group: Group) -> None:
        for episode in group.episodes:
            self.add("reward", episode.reward)
            for name, value in episode.metrics.items():
                self.add(f"env/{env}/metrics/{name}", value)
            self.add(f"env/{env}/turns", len(episode.turns))
            self.add(f"env/{env}/sequences", sum(episode.ends))
            self.add(f"env/{env}/out_of_budget", episode.out_of_budget)
            roles = [f"env/{env}/role/{episode.role}"] * bool(episode.role)
            for name in (f"env/{env}", *roles, *(f"env/{env}/tag/{tag}" for tag in group.tags)):
                self.add(f"{name}/reward", episode.reward)
        for turn in group.turns:
            self.add("reply_tokens", len(turn.tokens))
            self.add("truncated", turn.truncated)

    def means(self) -> dict[str, float]:
        return {name: total / self._counts[name] for name, total in self._sums.items()}
