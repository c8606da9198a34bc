"""A function as the judge of a tournament."""


def plainer(a: str, b: str) -> float:
    """1 if a has more different short words than b, 0 if fewer, and 0.5 for a tie."""
    first, second = (len({word for word in text.lower().split() if len(word) <= 4}) for text in (a, b))
    return 0.5 if first == second else float(first > second)
