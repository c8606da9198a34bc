"""A tool of one's own, beside a built-in tool and a built-in grader."""

PRICES = {"pen": 3, "lamp": 27, "desk": 140, "mug": 8}


def price(item: str) -> int:
    """Gives an item's price.

    Args:
        item: Its name, in the singular.
    """
    if item not in PRICES:
        raise ValueError(f"we sell only: {', '.join(PRICES)}.")
    return PRICES[item]
