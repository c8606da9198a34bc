"""Decides which player takes each of a game's roles."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from asyncrl.runtime.errors import UserError, suggestion

SELF = "self"  # The policy's name in the `opponents` and `seats` settings.


@dataclass(frozen=True)
class Lineup:
    """One assignment of players to roles, in which the policy meets one opponent."""

    players: Mapping[str, str]  # By role.
    opponent: str

    def episode_role(self, role: str) -> str:
        """Returns an episode's role, so that it is compared only with those in the same seat against this opponent."""
        return role if self.opponent == SELF else f"{role} vs {_short_name(self.opponent)}"

    def metric_name(self, name: str) -> str:
        """Returns the name under which a seat's metric is reported against this opponent."""
        return name if self.opponent == SELF else f"vs_{_short_name(self.opponent)}/{name}"


def make_lineups(
    roles: Sequence[str], seats: Mapping[str, str], opponents: Sequence[str], known_players: Collection[str]
) -> list[Lineup]:
    """Returns the lineups for every opponent. `seats` fixes the players of some roles, and the other roles are free.

    In self-play the policy takes every free role at once. Against another opponent it takes each of them in turn.
    """
    _validate_names(roles, seats, opponents, known_players)
    free_roles = [role for role in roles if seats.get(role, SELF) == SELF]
    if not free_roles:
        raise UserError("seats leaves none for the policy. Remove one.")
    if len({_short_name(opponent) for opponent in opponents}) < len(set(opponents)):
        raise UserError("two opponents have the same file name and function name. Rename one.")
    lineups = []
    for opponent in dict.fromkeys(opponents):
        players = {**seats, **dict.fromkeys(free_roles, opponent)}
        if opponent == SELF:
            lineups.append(Lineup(players, opponent))
        elif len(free_roles) == 1:
            raise UserError(f'there is no free seat for the opponent "{opponent}". Remove it, or one of seats.')
        else:
            lineups += [Lineup(players | {role: SELF}, opponent) for role in free_roles]
    return lineups


def _validate_names(
    roles: Sequence[str], seats: Mapping[str, str], opponents: Sequence[str], known_players: Collection[str]
) -> None:
    is_sequence = bool(roles) and not isinstance(roles, str)
    if not is_sequence or len(set(roles)) < len(roles) or not all(type(role) is str for role in roles):
        raise UserError(f'the game\'s roles are {roles!r:.80}. Name each once, as in roles = ("X", "O").')
    for role in seats:
        if role not in roles:
            raise UserError(f'seats names "{role}", which is no role of this game. {suggestion(role, roles)}')
    names = [SELF, *known_players]
    for player in (*seats.values(), *opponents):
        if player not in names:
            raise UserError(f'there is no player "{player}". {suggestion(player, names)}')


def _short_name(player: str) -> str:
    """Returns a player's name as metrics show it: "bots/easy.py:move" becomes "easy.move"."""
    without_folder = player.rpartition("/")[2]
    return without_folder.replace(".py:", ":").replace(":", ".")
