import re


def reward(completion: str, problem: dict[str, object], truncated: bool) -> float:
    """`completion` is the model's reply and `problem` is its row. Leave out any parameter that you do not need."""
    numbers = re.findall(r"\d+", completion)
    if not numbers or int(numbers[-1]) != problem["answer"]:
        return 0.0
    return 0.5 if truncated else 1.0
