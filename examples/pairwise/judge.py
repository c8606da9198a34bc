"""A function as the judge of a tournament."""


def count_short_words(text: str) -> int:
    return len({word for word in text.lower().split() if len(word) <= 4})


def plainer(a: str, b: str) -> float:
    """Returns 1 if a has more distinct short words than b, 0 if it has fewer, and 0.5 for a tie."""
    first = count_short_words(a)
    second = count_short_words(b)
    return 0.5 if first == second else float(first > second)
