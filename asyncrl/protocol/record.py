"""The base class of everything that is sent."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """The base of every message and of its parts. Unknown fields are ignored, so that a later release may add some."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)
