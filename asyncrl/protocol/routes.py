"""The experts that a mixture sent some tokens to, in the form in which they are sent and stored."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from asyncrl.protocol.record import Record
from asyncrl.types import UNKNOWN_EXPERT, Routes

_MAX_LAYERS = 1024
_MAX_TOP_K = 256


class PackedRoutes(Record):
    """A `Routes` array as raw bytes. An expert takes one byte, or two little-endian ones if any is above 255."""

    tokens: NonNegativeInt
    layers: Annotated[int, Field(gt=0, le=_MAX_LAYERS)]
    top_k: Annotated[int, Field(gt=0, le=_MAX_TOP_K)]
    data: bytes

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        count = math.prod(self.shape)
        if len(self.data) not in (count, 2 * count):
            raise ValueError("the routes' bytes do not fit their shape")
        return self

    @classmethod
    def pack(cls, routes: Routes) -> Self:
        dtype = "u1" if routes.max(initial=0) < 256 else "<i2"
        tokens, layers, top_k = routes.shape
        return cls.model_construct(tokens=tokens, layers=layers, top_k=top_k, data=routes.astype(dtype).tobytes())

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tokens, self.layers, self.top_k

    def unpack(self) -> Routes:
        dtype = "u1" if len(self.data) == math.prod(self.shape) else "<i2"
        return np.frombuffer(self.data, dtype).astype(np.int16).reshape(self.shape)


def whole_routes(previous: Routes | None, kept: int, last: Routes | None, length: int) -> Routes | None:
    """Returns the routes of a turn's `length` computed tokens, or None if no turn so far has had any.

    They end with `last`. Before that they are the `previous` turn's for the `kept` tokens that the two turns share.
    """
    example = previous if last is None else last
    if example is None:
        return None
    routes = np.full((length, *example.shape[1:]), UNKNOWN_EXPERT, np.int16)
    if previous is not None:
        inherited = previous[: min(kept, length)]
        routes[: len(inherited)] = inherited
    if last is not None:
        routes[length - len(last) :] = last
    return routes
