"""Games of several players. A game is one coroutine that asks its seats in turn, so no player can wait for ever."""
