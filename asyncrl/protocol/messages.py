"""Every message. Any of them may be lost or come twice: each is either repeated until answered, or harmless."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from asyncrl.protocol.codec import MAX_LENGTH
from asyncrl.protocol.group import Group, Name, Picture, Record, Tokens

HEARTBEAT_SECONDS = 1.0
CHUNK_BYTES = 4 << 20
MAX_NEWS = 8

# From a worker


class Hello(Record):
    """Repeated until welcomed."""


class Clock(Record):
    """Seconds since the worker's engine started, and how many of them it had nothing to sample."""

    running: NonNegativeFloat = 0.0
    idle: NonNegativeFloat = 0.0


class MetricsPort(Record):
    """Where the worker serves its metrics, and the `address` under which Prometheus finds that, if it is another."""

    host: Name
    port: Annotated[int, Field(gt=0, lt=65536)]
    address: Name | None = None


class Heartbeat(Record):
    """Renews the leases that it names. `capacity` is how many the worker can hold: 0 until it is ready."""

    capacity: Annotated[int, Field(ge=0, le=MAX_LENGTH)]
    holding: list[str]
    clock: Clock
    news: list[str] = Field(default=[], max_length=MAX_NEWS)  # of its engine, for the learner's operator
    version: NonNegativeInt = 0
    full: Annotated[float, Field(ge=0, le=1)] = 0.0  # the share of the last second in which it could not do more
    metrics: MetricsPort | None = None


class Failure(Record):
    reason: str
    retry: bool


class Result(Record):
    """Repeated until acknowledged."""

    lease: str
    attempt: NonNegativeInt
    outcome: Group | Failure
    clock: Clock


class Fetch(Record):
    """Asks for a part of a version: of a delta against `base` if the learner still has that, else of a snapshot."""

    version: PositiveInt
    base: PositiveInt | None
    offset: NonNegativeInt


class ProbeResult(Record):
    version: PositiveInt
    group: Group | None  # None if the version was no longer to be had


class Goodbye(Record):
    """Hands back every lease."""

    reason: str


class StatusQuery(Record):
    """From any key holder, which does not thereby join."""


# From the learner


class StatusReport(Record):
    status: str  # JSON


class Welcome(Record):
    run: Name
    config: str  # JSON, with the dtype and the model's commit decided
    context: PositiveInt  # the least that an engine must have
    model_fingerprint: Name
    tokenizer_fingerprint: Name
    env_fingerprints: dict[str, str]


class Rejoin(Record):
    """The learner does not know this worker: it restarted, or gave the worker up for lost."""


class Published(Record):
    """Sent to all after each step, and in answer to each heartbeat. `pinned` versions are under evaluation."""

    version: PositiveInt
    pinned: list[PositiveInt]


class Lease(Record):
    """To be sampled under `version` or newer, or if `pinned` (a held-out problem) under exactly that.

    Repeated until a heartbeat names it. Its `id` is good only for the worker that it was sent to.
    """

    id: str
    attempt: NonNegativeInt
    env: str
    epoch: NonNegativeInt
    index: NonNegativeInt
    row: str  # JSON, which holds numbers and text that MessagePack cannot
    version: PositiveInt
    pinned: bool


class Ack(Record):
    """The result is on disk, or no longer needed."""

    lease: str
    attempt: NonNegativeInt


class Chunk(Record):
    version: PositiveInt
    base: PositiveInt | None
    checksum: Name
    size: PositiveInt
    offset: NonNegativeInt
    data: Annotated[bytes, Field(min_length=1, max_length=CHUNK_BYTES)]


class Gone(Record):
    """The learner no longer has the version that was asked for."""

    version: PositiveInt


class Probe(Record):
    """Asks for a few short replies under one version, so that the learner can check their logprobs.

    Repeated until answered.
    """

    version: PositiveInt
    prompt: Tokens
    temperature: PositiveFloat
    images: list[Picture] = Field(default=[])


class Paused(Record):
    """The learner takes nothing in for now. The worker keeps what it has, and waits."""

    reason: str


class Dismissed(Record):
    """The worker is to exit: with `at_fault` because it is refused, and else because the run is over."""

    reason: str
    at_fault: bool


FROM_WORKER = (Hello, Heartbeat, Result, Fetch, ProbeResult, Goodbye, StatusQuery)
FROM_LEARNER = (Welcome, Rejoin, Published, Lease, Ack, Chunk, Gone, Probe, Paused, Dismissed, StatusReport)
