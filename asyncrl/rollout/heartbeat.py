"""Reports the worker's state: to the learner in heartbeats, and to the worker's own monitor."""

import asyncio
from collections import deque

from asyncrl.envs.graders.code.running import are_sandboxes_full
from asyncrl.protocol import messages
from asyncrl.protocol.codec import MAX_LENGTH
from asyncrl.rollout.joining import RunJoiner
from asyncrl.rollout.leases import HeldLeases
from asyncrl.rollout.link import Link
from asyncrl.rollout.monitor import Activity, WorkerMonitor


class HeartbeatSender:
    """Renews the held leases, and tells the learner how many the worker can hold. Each heartbeat empties `news`."""

    def __init__(
        self, link: Link, joiner: RunJoiner, leases: HeldLeases, monitor: WorkerMonitor, news: deque[str]
    ) -> None:
        self._link = link
        self._joiner = joiner
        self._leases = leases
        self._monitor = monitor
        self._news = news

    async def run(self) -> None:
        while True:
            await self.send()
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)

    async def send(self) -> None:
        runner = self._joiner.runner
        policy = self._joiner.policy
        # The engine may add news from another thread, so each line is popped: copying and clearing could lose one.
        news = [self._news.popleft() for _ in range(len(self._news))]
        heartbeat = messages.Heartbeat(
            capacity=runner.config.rollout.max_groups if runner else 0,
            holding=self._leases.ids[-MAX_LENGTH:],
            clock=self._joiner.clock(),
            news=news,
            version=policy.weights.latest if policy else 0,
            full=self._monitor.full_share,
            metrics=self._monitor.metrics_port,
        )
        await self._link.send_heartbeat(heartbeat)

    def activity(self) -> Activity:
        """Returns what the worker is doing now. The monitor averages it into the `full` of a heartbeat."""
        runner = self._joiner.runner
        policy = self._joiner.policy
        if runner is None or policy is None:
            return Activity(self._link.not_ready or "it is loading the model and setting up the environments.")
        is_full = (
            policy.metered_engine.is_saturated
            or len(self._leases) >= runner.config.rollout.max_groups
            or are_sandboxes_full()
            or any(env.is_full for env in runner.environments.values())
        )
        return Activity(
            not_ready=self._link.not_ready,
            groups_held=len(self._leases),
            groups_playing=len(self._leases.playing),
            version=policy.weights.latest,
            is_full=is_full,
            engine=policy.engine,
        )
