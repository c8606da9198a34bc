"""Frames between a worker and the learner, and the learner's validation of a group. An input is one frame."""

import asyncio
import hashlib
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgpack
import numpy as np

from asyncrl.learner.validator import GroupValidator, InvalidGroup
from asyncrl.protocol import codec, messages
from asyncrl.protocol.group import Episode, Group, Picture
from asyncrl.protocol.record import Record
from asyncrl.protocol.routes import PackedRoutes
from benchmarks.fuzz.model import model_files
from benchmarks.fuzz.mutator import Mutator
from benchmarks.harness.groups import make_group, make_turn


class _LedgerOfTwoVersions:
    async def call(self, method: Any, numbers: list[int]) -> dict[int, Any]:
        return {number: SimpleNamespace(step=number) for number in numbers if number in (1, 2)}


def _messages() -> list[Record]:
    extras = {
        "routes": PackedRoutes.pack(np.ones((4, 2, 2), np.int16)),
        "kept_set_sizes": np.int32([1, 2]),
        "kept_set_tokens": np.int32([8, 3, 9]),
        "teacher_logprobs": np.float32([-1, -2]),
    }
    turns = [make_turn().model_copy(update=extras), make_turn(kept=5, version=2)]
    episode = Episode(turns=turns, reward=1.0, metrics={"m": 1.0}, added_messages='[{"role": "user"}]')
    chat = Group(episodes=[episode, episode], temperature=1.0, tags=["tag"])
    picture = Picture(digest=hashlib.sha256(b"png").hexdigest(), tokens=2, data=b"png")
    shown = Episode(turns=[make_turn(observed=[5, -1, -1])], reward=0.0)
    illustrated = Group(episodes=[shown], temperature=1.0, images=[picture])
    clock = messages.Clock()
    outcomes = [make_group(), chat, illustrated, messages.Failure(reason="r", retry=True)]
    return [
        *(messages.Result(lease="l", attempt=0, outcome=outcome, clock=clock) for outcome in outcomes),
        messages.ProbeResult(version=1, group=chat),
        messages.Hello(),
        messages.Heartbeat(capacity=1, holding=["l"], clock=clock, metrics=messages.MetricsPort(host="h", port=1)),
        messages.Fetch(version=2, base=1, offset=0),
        messages.Command(id="c", action="set", settings=["a=1"]),
        messages.Lease(id="l", attempt=0, env="e", epoch=0, index=0, row="{}", version=1, pinned=False),
        messages.Chunk(version=2, base=1, checksum="c", size=1, offset=0, data=b"x"),
        messages.Probe(version=1, prompt=np.int32([1, -1]), temperature=1.0, images=[picture]),
        messages.Published(version=2, pinned=[1]),
    ]


SEEDS = [codec.encode(message) for message in _messages()]
_DONORS = [msgpack.unpackb(seed) for seed in SEEDS]
_LOOP = asyncio.new_event_loop()


def mutate(data: bytes, mutator: Mutator) -> bytes:
    if mutator.chance(0.85):
        with suppress(ValueError, TypeError, OverflowError):
            changed = mutator.change_value(msgpack.unpackb(data), _DONORS)
            return bytes(msgpack.packb(changed, unicode_errors="surrogatepass"))
    return mutator.change_bytes(data, SEEDS)


def check(data: bytes) -> None:
    try:
        message = codec.decode(data, [*messages.FROM_WORKER, *messages.FROM_LEARNER])
    except codec.BadMessage:
        return
    match message:
        case messages.Result(outcome=Group() as group) | messages.ProbeResult(group=Group() as group):
            validator = GroupValidator(model_files(), _LedgerOfTwoVersions())
            try:
                valid = _LOOP.run_until_complete(validator.validate(group, "{}", None))
            except InvalidGroup:
                return
            stored = Group.from_stored(msgpack.unpackb(msgpack.packb(valid.group.model_dump())))
            list(stored.unfold())
            list(stored.unfold_routes())
            stored.unfold_messages()
