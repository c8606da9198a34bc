"""Who sits where."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from asyncrl.runtime.errors import UserError, suggestion

SELF = "self"


@dataclass(frozen=True)
class Lineup:
    holders: Mapping[str, str]  # by role
    opponent: str

    def label(self, role: str) -> str:
        """Episodes are compared only with those that had the same seat against the same opponent."""
        return role if self.opponent == SELF else f"{role} vs {short_name(self.opponent)}"

    def metric(self, name: str) -> str:
        return name if self.opponent == SELF else f"vs_{short_name(self.opponent)}/{name}"


def short_name(player: str) -> str:
    """Of bots/easy.py:move it is easy.move."""
    return player.rpartition("/")[2].replace(".py:", ":").replace(":", ".")


def lineups(
    roles: Sequence[str], seats: Mapping[str, str], opponents: Sequence[str], players: Collection[str]
) -> list[Lineup]:
    """Against itself the policy holds every free seat at once, and against any other each of them in turn."""
    if isinstance(roles, str) or not roles or len(set(roles)) < len(roles) or not all(type(r) is str for r in roles):
        raise UserError(f'the game\'s roles are {roles!r:.80}. Name each once, as in roles = ("X", "O").')
    for role in seats.keys() - set(roles):
        raise UserError(f'seats names "{role}", which is no role of this game. {suggestion(role, roles)}')
    for name in {*seats.values(), *opponents} - {SELF, *players}:
        raise UserError(f'there is no player "{name}". {suggestion(name, [SELF, *players])}')
    if not (free := [role for role in roles if seats.get(role, SELF) == SELF]):
        raise UserError("seats leaves none for the policy. Remove one.")
    if len(set(map(short_name, opponents))) < len(set(opponents)):
        raise UserError("two opponents have the same file name and function name. Rename one.")
    found = []
    for opponent in dict.fromkeys(opponents):
        if opponent != SELF and len(free) == 1:
            raise UserError(f'there is no free seat for the opponent "{opponent}". Remove it, or one of seats.')
        for own in free[:1] if opponent == SELF else free:
            found.append(Lineup({**seats, **dict.fromkeys(free, opponent), own: SELF}, opponent))
    return found
