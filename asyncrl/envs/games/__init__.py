"""Multi-agent games. A game is one coroutine that asks its seats for moves, so players cannot deadlock each other."""
