"""The refusals that the SDK treats differently from a plain `UserError`, which is a 400."""

from asyncrl.runtime.errors import UserError


class NotFound(UserError):
    """What the request names does not exist, or exists no longer. It is a 404."""


class Busy(UserError):
    """The client has too much waiting. It is a 429, after which the SDK waits and sends the same request again."""
